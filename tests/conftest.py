import os

# No test may look for a cloud's credentials or report home.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", HF_HUB_DISABLE_TELEMETRY="1", TOKENIZERS_PARALLELISM="false")
os.environ.update(GCSFS_NO_TELEMETRY="1", NO_GCE_CHECK="true")
