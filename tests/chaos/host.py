"""torchrun, with its ranks forked from a process that has made the slow imports. So a restart takes a second."""

import multiprocessing

if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["torch.distributed.run", "shardwise.api", "shardwise.train.job"])
    from torch.distributed.run import main

    main()
