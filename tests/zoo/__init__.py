"""A tiny copy of each architecture in transformers, sharded and compared with one plain process."""
