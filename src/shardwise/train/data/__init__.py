"""From a user's files to token ids: `files` -> `readers` -> `examples` -> `cache`."""
