//! Attention in float64, written from the definition.
