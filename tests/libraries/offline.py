def stay_offline():
    """Call it in a rank. On some CPUs, importing bitsandbytes would ask the hub for a kernel."""
    import huggingface_hub.constants

    huggingface_hub.constants.HF_HUB_OFFLINE = True
