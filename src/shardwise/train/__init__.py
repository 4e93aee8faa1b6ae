"""The fine-tuning job behind `shardwise train`. `job.py` shows how its parts fit, and `loop.py` is the training."""
