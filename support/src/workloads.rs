//! Reads a file of workloads, such as `benches/workloads.json`.

use std::num::NonZero;
use std::path::Path;

use anyhow::Context;
use rand::SeedableRng;
use rand::seq::index;
use rand_chacha::ChaCha8Rng;
use ringattn::{Config, DType, Documents, MaskRange, RangeKind};
use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Workloads {
    /// For one device.
    #[serde(default)]
    pub kernel: Vec<Workload>,
    /// For several ranks.
    #[serde(default)]
    pub parallel: Vec<Workload>,
}

/// One layer's attention over one packed sequence.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Workload {
    pub name: String,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub head_dim_v: usize,
    pub causal: bool,
    /// The size of the blocks, if it is causal from block to block.
    pub block: Option<usize>,
    pub sparse: Option<Sparse>,
    pub window_left: Option<usize>,
    pub softcap: Option<f32>,
    pub dropout: Option<f32>,
    /// In place of bf16.
    #[serde(default)]
    pub f16: bool,
    #[serde(default)]
    pub sinks: bool,
    /// The length of a prompt that all the documents share.
    pub prefix: Option<usize>,
    #[serde(default = "one_rank")]
    pub ranks: usize,
    pub seqlens: Vec<usize>,
}

/// Each block of queries sees its own keys, and random earlier blocks of its document.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sparse {
    /// In tokens.
    pub block: NonZero<usize>,
    /// In blocks, its own included.
    pub seen: NonZero<usize>,
}

impl Sparse {
    pub fn ranges(self, documents: &Documents) -> Vec<MaskRange> {
        let (size, mut random) = (self.block.get(), ChaCha8Rng::seed_from_u64(0));
        let mut ranges = Vec::new();
        for offsets in documents.cu_seqlens().array_windows() {
            let [start, end] = offsets.map(|offset| offset as usize);
            let block = |index: usize| start + index * size..end.min(start + (index + 1) * size);
            for own in 0..(end - start).div_ceil(size) {
                let earlier = index::sample(&mut random, own, own.min(self.seen.get() - 1));
                let range = |keys| MaskRange::new(block(own), block(keys), RangeKind::Full);
                ranges.extend(earlier.into_iter().chain([own]).map(range));
            }
        }
        ranges
    }
}

fn one_rank() -> usize {
    1
}

impl Workloads {
    /// Those of `benches/workloads.json`, embedded so that a bundled program runs anywhere.
    pub fn standard() -> Self {
        Self::parse(include_str!("../../benches/workloads.json")).expect("the file is valid")
    }

    pub fn parse(json: &str) -> anyhow::Result<Self> {
        Ok(serde_json::from_str(json)?)
    }

    pub fn read(path: impl AsRef<Path>) -> anyhow::Result<Self> {
        let path = path.as_ref();
        let parse = || Self::parse(&std::fs::read_to_string(path)?);
        parse().with_context(|| format!("cannot read workloads from {}", path.display()))
    }
}

pub fn named<'a>(workloads: &'a [Workload], name: &str) -> anyhow::Result<&'a Workload> {
    let found = workloads.iter().find(|workload| workload.name == name);
    found.with_context(|| format!("no workload is named {name}"))
}

impl Workload {
    pub fn documents(&self) -> ringattn::Result<Documents> {
        let documents = self.dense_documents()?;
        match self.sparse {
            Some(sparse) => documents.clone().with_ranges(sparse.ranges(&documents)),
            None => Ok(documents),
        }
    }

    /// A shared prompt comes first, as the parent of all the others.
    fn dense_documents(&self) -> ringattn::Result<Documents> {
        let Some(prefix) = self.prefix else {
            return Documents::from_lengths(&self.seqlens);
        };
        let mut parents = vec![0; 1 + self.seqlens.len()];
        parents[0] = -1;
        Documents::from_lengths(&[&[prefix], &self.seqlens[..]].concat())?.with_parents(&parents)
    }

    pub fn config(&self) -> Config {
        let config = Config::new(self.heads, self.kv_heads, self.head_dim).v_dim(self.head_dim_v);
        let config = if self.causal || self.block.is_some() {
            config.block_causal(self.block)
        } else {
            config
        };
        config.window_left(self.window_left).softcap(self.softcap).dropout(self.dropout)
    }

    pub fn dtype(&self) -> DType {
        if self.f16 { DType::F16 } else { DType::Bf16 }
    }
}
