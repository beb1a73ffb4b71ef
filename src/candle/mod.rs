//! Differentiable ops for candle.
