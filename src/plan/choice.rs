//! A strategy and a stride, and how they deal out the heads.

use super::heads::{HeadCount, Heads};
use crate::{Config, Strategy};

#[derive(Clone, Debug)]
pub(super) struct Choice {
    pub strategy: Strategy,
    pub stride: usize,
    pub chunks: usize,
    /// The heads of each member of a team.
    pub heads: Vec<Heads>,
    /// Summed over the members: all their heads, and those of their first chunks.
    pub team_heads: HeadCount,
    pub team_chunk: HeadCount,
}

impl Choice {
    pub fn new(config: &Config, strategy: Strategy, members: usize, stride: usize) -> Self {
        let heads =
            Vec::from_iter((0..members).map(|member| Heads::of_member(config, member, members)));
        Self {
            strategy,
            stride,
            chunks: config.kv_heads.div_ceil(members).div_ceil(stride),
            team_heads: heads.iter().map(Heads::count).sum(),
            team_chunk: heads.iter().map(|heads| heads.chunk(0, stride).count()).sum(),
            heads,
        }
    }
}
