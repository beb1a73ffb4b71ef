//! Random combinations of masks, options, shapes, strides and ranks, against the reference.

use anyhow::{Context, Result};
use rand::Rng;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use ringattn::{Config, DType, Documents};

use crate::Suite;
use crate::harness::*;
use crate::strides::Spacing;

const GROUPS: u64 = 8;
/// Plain attention's error, which sets the bound, is a matter of luck on fewer.
const LEAST_TOKENS: usize = 16;

pub fn register(suite: &mut Suite) {
    for group in 0..GROUPS {
        suite.add(&format!("group_{group}"), move |backend| {
            let cases = if backend.is_emulated() { 30 } else { 60 };
            (0..cases)
                .map(|case| case * GROUPS + group)
                .try_for_each(|seed| try_seed(backend, seed))
        });
    }
}

fn try_seed(backend: Backend, seed: u64) -> Result<()> {
    let mut draw = Draw { random: seeded(seed), backend };
    let has_own_keys = draw.sometimes(0.15);
    let problem = draw.problem(has_own_keys)?;
    let setup = draw.setup(has_own_keys, problem.heads().kv);
    let Problem { documents, config, operands: Operands { q, sinks, d_lse, .. } } = &problem;
    let checked = setup.check(backend, &problem, &Expected::new(&problem)?);
    checked.map(drop).with_context(|| {
        let (sinks, d_lse) = (sinks.is_some(), d_lse.is_some());
        format!("seed {seed}: {}, sinks {sinks}, d_lse {d_lse}, {config:?}, {documents:?}", q.dtype)
    })
}

struct Draw {
    random: ChaCha8Rng,
    backend: Backend,
}

impl Draw {
    fn sometimes(&mut self, probability: f64) -> bool {
        self.random.random_bool(probability)
    }

    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.random).expect("there are choices")
    }

    /// As often tiny as it is past a tile.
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

    fn problem(&mut self, has_own_keys: bool) -> Result<Problem> {
        let count: usize = self.random.random_range(1..=5);
        let mut lengths = Vec::from_iter((0..count).map(|_| self.length()));
        lengths[count / 2] += LEAST_TOKENS;
        let mut documents = Documents::from_lengths(&lengths)?;
        let rows = documents.tokens() + self.one_of(&[0, 0, 1, 70]);
        documents = documents.padded_to(rows)?;
        if !has_own_keys && self.sometimes(0.3) {
            let parents = (0..count).map(|document| self.random.random_range(-1..document as i32));
            documents = documents.with_parents(&Vec::from_iter(parents))?;
        }
        let mut problem =
            Problem::random(documents, self.heads(), self.random.random::<u32>().into());
        if has_own_keys {
            lengths.fill_with(|| self.length());
            lengths[count / 2] += LEAST_TOKENS;
            let keys = Documents::from_lengths(&lengths)?;
            let offsets = Vec::from_iter(keys.cu_seqlens().iter().map(|&offset| offset as usize));
            problem = problem.with_keys(&offsets, self.one_of(&[0, 3]))?;
        }
        if self.sometimes(0.2) {
            let open = lengths.iter().map(|&length| self.random.random_range(0..=length));
            problem.documents = problem.documents.with_prefix_lm(&Vec::from_iter(open))?;
        }
        if self.sometimes(0.3) {
            problem = problem.with_sinks();
        }
        if self.sometimes(0.3) {
            problem = problem.with_d_lse();
        }
        let heads = problem.heads().query;
        Ok(problem.with_options(|config| self.options(config, heads)))
    }

    fn options(&mut self, mut config: Config, heads: usize) -> Config {
        let slopes = Vec::from_iter((0..heads).map(|_| self.random.random_range(0.0..0.3)));
        type Set<'a> = &'a dyn Fn(Config, &mut Draw) -> Config;
        let options: [(f64, Set<'_>); 8] = [
            (0.7, &|config, _| config.causal()),
            (0.3, &|config, draw| config.window_left(draw.length())),
            (0.2, &|config, draw| config.window_right(draw.length())),
            (0.2, &|config, draw| config.chunked(draw.length() + 1)),
            (0.2, &|config, draw| config.scale(draw.random.random_range(0.01..0.3))),
            (0.25, &|config, draw| config.softcap(draw.one_of(&[0.5, 3.0, 50.0]))),
            (0.25, &|config, _| config.alibi(slopes.clone())),
            (0.25, &|config, draw| config.dropout(draw.one_of(&[0.1, 0.5]))),
        ];
        for (probability, set) in options {
            if self.sometimes(probability) {
                config = set(config, self);
            }
        }
        config
    }

    fn setup(&mut self, has_own_keys: bool, kv_heads: usize) -> Setup {
        let ranks = if has_own_keys { 1 } else { self.one_of(&[1, 1, 2, 3, 4, 6]) };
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
