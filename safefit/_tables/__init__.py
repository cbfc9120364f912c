"""Arrays, frames and batches, as people hold them, for GPs and trees alike. It imports no framework."""
