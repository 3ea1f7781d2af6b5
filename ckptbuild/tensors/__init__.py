"""The checkpoint model, its lazy transforms, and the pipeline that streams their blocks."""
