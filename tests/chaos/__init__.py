"""`shardwise train` on two hosts, under torchrun's restarts, with faults at random moments."""
