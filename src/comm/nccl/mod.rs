//! Ranks as processes, over NCCL.
