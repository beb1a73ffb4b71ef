//! Seeded combinations of masks, options, shapes, strides and ranks.

use std::ops::Range;

use anyhow::{Context, Result};
use rand::RngExt;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use ringattn::{Config, DType, MaskRange, RangeKind};

use crate::corpus::{Corpus, Document};
use crate::harness::*;
use crate::strides::Spacing;

pub struct Draw {
    pub random: ChaCha8Rng,
    backend: Backend,
}

impl Draw {
    /// Tries `property` on a random case for each of the first `emulated` seeds on the emulator, and
    /// the first `elsewhere` on any other device.
    pub fn each(
        backend: Backend,
        seeds: impl Iterator<Item = u64>,
        [emulated, elsewhere]: [usize; 2],
        property: impl Fn(&mut Self, &Corpus, Setup) -> Result<()>,
    ) -> Result<()> {
        for seed in seeds.take(if backend.is_emulated() { emulated } else { elsewhere }) {
            let mut draw = Self { random: seeded(seed), backend };
            let has_own_keys = draw.sometimes(0.15);
            let corpus = draw.corpus(has_own_keys)?;
            let setup = draw.setup(corpus.tight.heads().kv);
            property(&mut draw, &corpus, setup).with_context(|| {
                let Problem { config, operands: Operands { q, sinks, d_lse, .. }, .. } =
                    &corpus.tight;
                let (sinks, d_lse, documents) =
                    (sinks.is_some(), d_lse.is_some(), &corpus.documents);
                format!(
                    "seed {seed}: {}, sinks {sinks}, d_lse {d_lse}, {config:?}, {documents:?}",
                    q.dtype
                )
            })?;
        }
        Ok(())
    }

    pub fn sometimes(&mut self, probability: f64) -> bool {
        self.random.random_bool(probability)
    }

    pub fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.random).expect("there are choices")
    }

    /// Tiny lengths are about as likely as ones that exceed a tile.
    fn length(&mut self) -> usize {
        let most = self.one_of(&[2, 20, 70, 300]);
        self.random.random_range(0..=most)
    }

    fn dim(&mut self) -> usize {
        let most = self.one_of(&[8, 16, 32]);
        8 * self.random.random_range(1..=most)
    }

    fn heads(&mut self) -> Heads {
        let (kv, qk_dim) = (self.one_of(&[1, 1, 2, 3, 4]), self.dim());
        let dtypes = [DType::Bf16, DType::F16, DType::F32];
        Heads {
            query: kv * self.one_of(&[1, 1, 2, 3, 4, 7]),
            kv,
            qk_dim,
            v_dim: if self.sometimes(0.3) { self.dim() } else { qk_dim },
            dtype: self.one_of(&dtypes[..if self.backend == Backend::Cpu { 3 } else { 2 }]),
        }
    }

    /// Some of `length` rows, perhaps none.
    fn rows(&mut self, length: usize) -> Range<usize> {
        let start = self.random.random_range(0..=length);
        start..self.random.random_range(start..=length)
    }

    fn documents(&mut self, has_own_keys: bool) -> Vec<Document> {
        let [shares, has_images] = [0.3, 0.2].map(|share| !has_own_keys && self.sometimes(share));
        let [opens, has_ranges] = [0.2, 0.3].map(|share| self.sometimes(share));
        let mut documents: Vec<Document> = Vec::new();
        for index in 0..self.random.random_range(1..=5usize) {
            let parent = self.random.random_range(0..=index).checked_sub(1);
            let parent = parent.filter(|&parent| shares && !documents[parent].is_copy);
            let mut document = Document { parent, ..Document::default() };
            if let Some(original) = parent.filter(|_| self.sometimes(0.3)) {
                (document.lengths, document.is_copy) = (documents[original].lengths, true);
            } else {
                let queries = self.length();
                let keys = if has_own_keys { self.length() } else { queries };
                document.lengths = [queries, keys];
                document.open = if opens { self.random.random_range(0..=keys) } else { 0 };
                document.bidirectional.extend(has_images.then(|| self.rows(queries)));
            }
            documents.push(document);
            documents[index].ranges = has_ranges.then(|| self.ranges(&documents));
        }
        documents
    }

    /// Random ranges for the last of `documents`.
    fn ranges(&mut self, documents: &[Document]) -> Vec<(MaskRange, usize)> {
        use RangeKind::*;
        let own = documents.len() - 1;
        let lineage = Vec::from_iter(std::iter::successors(Some(own), |&at| documents[at].parent));
        Vec::from_iter((0..self.one_of(&[1, 3, 8, 20])).map(|_| {
            let source = self.one_of(&lineage);
            let queries = self.rows(documents[own].lengths[0]);
            let keys = self.rows(documents[source].lengths[1]);
            (
                MaskRange::new(
                    queries,
                    keys,
                    self.one_of(&[Full, Causal, InverseCausal, BiCausal]),
                ),
                source,
            )
        }))
    }

    fn corpus(&mut self, has_own_keys: bool) -> Result<Corpus> {
        let documents = self.documents(has_own_keys);
        let mut corpus =
            Corpus::new(documents, has_own_keys, self.heads(), self.random.random::<u32>().into())?;
        let mut problem = corpus.tight;
        if self.sometimes(0.3) {
            problem = problem.with_sinks();
        }
        if self.sometimes(0.3) {
            problem = problem.with_d_lse();
        }
        let heads = problem.heads().query;
        corpus.tight = problem.with_options(|config| self.options(config, heads));
        Ok(corpus)
    }

    fn options(&mut self, mut config: Config, heads: usize) -> Config {
        let slopes = Vec::from_iter((0..heads).map(|_| self.random.random_range(0.0..0.3)));
        type Set<'a> = &'a dyn Fn(Config, &mut Draw) -> Config;
        let options: [(f64, Set<'_>); 10] = [
            (0.7, &|config, _| config.causal()),
            (0.15, &|config, draw| config.block_causal(draw.length() + 1)),
            (0.3, &|config, draw| config.global_tokens(draw.length())),
            (0.3, &|config, draw| config.window_left(draw.length())),
            (0.2, &|config, draw| config.window_right(draw.length())),
            (0.2, &|config, draw| config.chunked(draw.length() + 1)),
            (0.2, &|config, draw| config.scale(draw.random.random_range(0.01..0.3f32))),
            (0.25, &|config, draw| config.softcap(draw.one_of(&[0.5, 3.0, 50.0]))),
            (0.25, &|config, _| config.alibi(slopes.clone())),
            (0.25, &|config, draw| config.dropout(draw.random.random_range(0.0..0.9f32))),
        ];
        for (probability, set) in options {
            if self.sometimes(probability) {
                config = set(config, self);
            }
        }
        config
    }

    fn setup(&mut self, kv_heads: usize) -> Setup {
        let ranks = self.one_of(&[1, 1, 2, 3, 4, 6]);
        let strategy = self.one_of(&strategies(ranks));
        let stride = self.one_of(&Vec::from_iter(divisors(kv_heads)));
        let gaps: &[usize] =
            if self.backend == Backend::Cpu { &[0, 0, 1, 8] } else { &[0, 0, 8, 24] };
        let [offset, row_gap, head_gap] = [(); 3].map(|()| self.one_of(gaps));
        Setup {
            ranks,
            placement: self.one_of(&PLACEMENTS),
            strategy: self.sometimes(0.8).then_some(strategy),
            heads_k_stride: self.sometimes(0.7).then_some(stride),
            spacing: Spacing { offset, row_gap, head_gap, heads_first: self.sometimes(0.2) },
            repeats: 0,
        }
    }
}
