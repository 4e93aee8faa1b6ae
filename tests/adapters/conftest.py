import pytest
import torch


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    """The references are tiny, and threads that wait for each other on a busy machine make them ten times slower."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")  # Without it, Accelerate gives each CPU rank more.
        yield
    torch.set_num_threads(before)
