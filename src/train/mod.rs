//! Batch, loss and sampling helpers for sequence-parallel training.
