//! One sequence's attention, with its tensors on the host.

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;
use ringattn::half::{bf16, f16};
use ringattn::reference::Reference;
use ringattn::{AsView, Config, DType, Device, Documents, Inputs, Tensor, Upstream};

/// A dense tensor, whose values are exact in `dtype`.
#[derive(Clone)]
pub struct Array {
    pub values: Vec<f32>,
    pub shape: [usize; 3],
    pub dtype: DType,
}

/// What the two passes read.
#[derive(Clone)]
pub struct Operands<T = Array> {
    pub q: T,
    pub k: T,
    pub v: T,
    pub sinks: Option<T>,
    /// Without it there is no backward pass.
    pub d_out: Option<T>,
    pub d_lse: Option<T>,
    pub seed: u64,
}

#[derive(Clone)]
pub struct Problem {
    pub documents: Documents,
    pub config: Config,
    pub operands: Operands,
}

/// The sizes and type of a problem's heads.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub query: usize,
    pub kv: usize,
    pub qk_dim: usize,
    pub v_dim: usize,
    pub dtype: DType,
}

impl Heads {
    /// In bf16.
    pub const fn new(query: usize, kv: usize, dim: usize) -> Self {
        Self { query, kv, qk_dim: dim, v_dim: dim, dtype: DType::Bf16 }
    }

    pub fn of(Operands { q, v, .. }: &Operands) -> Self {
        let ([_, query, qk_dim], [_, kv, v_dim]) = (q.shape, v.shape);
        Self { query, kv, qk_dim, v_dim, dtype: q.dtype }
    }

    pub fn config(self) -> Config {
        Config::new(self.query, self.kv, self.qk_dim).v_dim(self.v_dim)
    }
}

impl Array {
    /// Standard normal values.
    pub fn random(shape: [usize; 3], dtype: DType, random: &mut impl RngExt) -> Self {
        let round = |value| match dtype {
            DType::Bf16 => bf16::from_f32(value).to_f32(),
            DType::F16 => f16::from_f32(value).to_f32(),
            _ => value,
        };
        let values = random.sample_iter(StandardNormal).take(shape.iter().product());
        Self { values: values.map(round).collect(), shape, dtype }
    }

    pub fn filled(shape: [usize; 3], dtype: DType, value: f32) -> Self {
        Self { values: vec![value; shape.iter().product()], shape, dtype }
    }

    /// Gives all elements of a row one value.
    pub fn set_rows(&mut self, value: impl Fn(usize) -> f32) {
        let width = self.width();
        self.values.chunks_mut(width).enumerate().for_each(|(row, values)| values.fill(value(row)));
    }

    pub fn widened(&self) -> Vec<f64> {
        self.values.iter().copied().map(f64::from).collect()
    }

    /// The elements of one row.
    pub fn width(&self) -> usize {
        self.shape[1] * self.shape[2]
    }

    pub fn upload(&self, device: &Device) -> ringattn::Result<Tensor> {
        Tensor::from_f32(device, &self.values, self.dtype, self.shape)
    }
}

impl<T> Operands<T> {
    pub fn try_map<'a, U, E>(
        &'a self,
        change: impl Fn(&'a T) -> Result<U, E>,
    ) -> Result<Operands<U>, E> {
        Ok(Operands {
            q: change(&self.q)?,
            k: change(&self.k)?,
            v: change(&self.v)?,
            sinks: self.sinks.as_ref().map(&change).transpose()?,
            d_out: self.d_out.as_ref().map(&change).transpose()?,
            d_lse: self.d_lse.as_ref().map(&change).transpose()?,
            seed: self.seed,
        })
    }
}

impl Operands<Tensor> {
    /// Random bf16 tensors of `rows` rows, for a test that makes its own plan.
    pub fn random(device: &Device, rows: usize, [heads, kv_heads, dim]: [usize; 3]) -> Self {
        let problem = Problem::full(&[rows], Heads::new(heads, kv_heads, dim));
        problem.and_then(|problem| problem.operands.upload(device)).expect("the sizes are valid")
    }
}

impl Operands {
    pub fn upload(&self, device: &Device) -> ringattn::Result<Operands<Tensor>> {
        self.try_map(|array| array.upload(device))
    }
}

impl<T: AsView> Operands<T> {
    pub fn inputs(&self) -> Inputs<'_> {
        let inputs = Inputs::new(&self.q, &self.k, &self.v).seed(self.seed);
        self.sinks.iter().fold(inputs, Inputs::sinks)
    }

    pub fn upstream(&self) -> Option<Upstream<'_>> {
        Some(self.d_lse.iter().fold(Upstream::new(self.d_out.as_ref()?), Upstream::lse))
    }
}

pub fn seeded(seed: u64) -> ChaCha8Rng {
    ChaCha8Rng::seed_from_u64(seed)
}

/// Whether each row is in a document.
pub fn real_rows(documents: &Documents) -> Vec<bool> {
    let mut is_real = vec![false; documents.rows()];
    for (&start, length) in documents.cu_seqlens().iter().zip(documents.seqused()) {
        is_real[start as usize..][..length as usize].fill(true);
    }
    is_real
}

impl Problem {
    /// Full attention over random values, with NaN in the padding.
    pub fn random(documents: Documents, heads: Heads, seed: u64) -> Self {
        let (mut random, is_real) = (seeded(seed), real_rows(&documents));
        let mut array = |count: usize, dim: usize| {
            let mut array = Array::random([documents.rows(), count, dim], heads.dtype, &mut random);
            let rows = array.values.chunks_mut(count * dim).zip(&is_real);
            rows.filter(|(_, real)| !**real).for_each(|(row, _)| row.fill(f32::NAN));
            array
        };
        let operands = Operands {
            q: array(heads.query, heads.qk_dim),
            k: array(heads.kv, heads.qk_dim),
            v: array(heads.kv, heads.v_dim),
            d_out: Some(array(heads.query, heads.v_dim)),
            sinks: None,
            d_lse: None,
            seed,
        };
        Self { documents, config: heads.config(), operands }
    }

    pub fn full(lengths: &[usize], heads: Heads) -> ringattn::Result<Self> {
        Ok(Self::random(Documents::from_lengths(lengths)?, heads, 1))
    }

    pub fn causal(lengths: &[usize], heads: Heads) -> ringattn::Result<Self> {
        Ok(Self::full(lengths, heads)?.with_options(Config::causal))
    }

    /// Gives the documents new keys of their own, followed by `padding` rows of NaN.
    pub fn with_keys(self, offsets: &[usize], padding: usize) -> ringattn::Result<Self> {
        let rows = offsets[offsets.len() - 1] + padding;
        let keys = Documents::from_cu_seqlens(offsets)?.padded_to(rows)?;
        let Operands { k, v, .. } =
            Self::random(keys, self.heads(), self.operands.seed + 1).operands;
        let documents = self.documents.with_keys(offsets, rows)?;
        Ok(Self { documents, operands: Operands { k, v, ..self.operands }, ..self })
    }

    pub fn with_sinks(mut self) -> Self {
        let shape = [self.heads().query, 1, 1];
        self.operands.sinks = Some(Array::random(shape, DType::F32, &mut seeded(2)));
        self
    }

    pub fn with_d_lse(mut self) -> Self {
        let shape = [self.heads().query, self.documents.rows(), 1];
        let mut d_lse = Array::random(shape, DType::F32, &mut seeded(self.operands.seed + 3));
        let is_real = real_rows(&self.documents);
        let padding =
            d_lse.values.iter_mut().zip(is_real.iter().cycle()).filter(|(_, real)| !**real);
        padding.for_each(|(value, _)| *value = f32::NAN);
        self.operands.d_lse = Some(d_lse);
        self
    }

    /// Makes each output the mean index of the keys that its query sees.
    pub fn probe(mut self) -> Self {
        self.operands.q.values.fill(0.0);
        self.operands.v.set_rows(|row| row as f32);
        self
    }

    /// Changes the config.
    pub fn with_options(self, options: impl FnOnce(Config) -> Config) -> Self {
        Self { config: options(self.config), ..self }
    }

    pub fn heads(&self) -> Heads {
        Heads::of(&self.operands)
    }

    pub fn reference(&self) -> Reference<'_, f32> {
        let Operands { q, k, v, sinks, d_out, d_lse, seed } = &self.operands;
        let reference =
            Reference::new(&self.documents, &self.config, &q.values, &k.values, &v.values);
        let reference = sinks.iter().fold(reference.seed(*seed), |r, sinks| r.sinks(&sinks.values));
        let reference = d_out.iter().fold(reference, |r, d_out| r.d_out(&d_out.values));
        d_lse.iter().fold(reference, |r, d_lse| r.d_lse(&d_lse.values))
    }
}
