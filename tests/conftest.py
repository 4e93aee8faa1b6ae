import os
import signal

from tests import cards, simulated  # noqa: F401

# No test may look for a cloud's credentials or report home.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", HF_HUB_DISABLE_TELEMETRY="1", TOKENIZERS_PARALLELISM="false")
os.environ.update(GCSFS_NO_TELEMETRY="1", NO_GCE_CHECK="true")
os.environ["HF_HUB_OFFLINE"] = "1"  # On some CPUs, importing bitsandbytes would ask the hub for a kernel.

# A shell starts background jobs with Ctrl-C ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_terminal_summary(terminalreporter):
    if any(simulated.NO_COMPILER in str(report.longrepr) for report in terminalreporter.stats.get("skipped", [])):
        terminalreporter.write_line(simulated.NO_COMPILER)
