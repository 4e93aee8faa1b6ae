"""`shardwise check`: a script's sharded run beside a plain one (`script`), or a test of the machines (`machines`)."""
