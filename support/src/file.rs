//! Reads a problem from a safetensors file.

use std::collections::BTreeMap;
use std::ops::Range;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use ringattn::half::{bf16, f16};
use ringattn::{Config, DType, Documents, MaskRange, RangeKind};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use crate::problem::{Array, Heads, Operands, Problem};

/// The tensors that have not been taken yet.
pub struct File<'a>(BTreeMap<String, TensorView<'a>>);

/// The metadata that has not been taken yet.
struct Options(BTreeMap<String, String>);

/// Fails on any tensor or option that it does not know, but for `expected.*`.
pub fn read_problem(bytes: &[u8]) -> Result<Problem> {
    let mut file = File::new(bytes)?;
    let operands = file.operands()?;
    let documents = file.documents(operands.q.shape[0], operands.k.shape[0])?;
    let heads = Heads::of(&operands);
    let slopes = file.floats("alibi_slopes", &[("heads", Some(heads.query))])?;
    let mut config = heads.config();
    config.alibi_slopes = slopes.map(|slopes| slopes.values);
    refuse("tensors", file.0.keys().filter(|name| !name.starts_with("expected.")))?;

    let metadata = SafeTensors::read_metadata(bytes)?.1.metadata().clone();
    let config = Options(metadata.into_iter().flatten().collect()).apply(config)?;
    Ok(Problem { documents, config, operands })
}

fn refuse<'a>(what: &str, names: impl Iterator<Item = &'a String>) -> Result<()> {
    let names = Vec::from_iter(names);
    ensure!(names.is_empty(), "unknown {what}, which would be left out: {names:?}");
    Ok(())
}

fn required<T>(name: &str, tensor: Option<T>) -> Result<T> {
    tensor.with_context(|| format!("there is no tensor {name}"))
}

impl<'a> File<'a> {
    pub fn new(bytes: &'a [u8]) -> Result<Self> {
        let tensors = SafeTensors::deserialize(bytes).map_err(|error| match error {
            SafeTensorError::HeaderTooSmall
            | SafeTensorError::InvalidHeaderLength
            | SafeTensorError::MetadataIncompleteBuffer => {
                anyhow!("truncated or damaged: its {} bytes do not fit its header", bytes.len())
            }
            error => anyhow!("not a safetensors file: {error}"),
        })?;
        Ok(Self(tensors.tensors().into_iter().collect()))
    }

    fn operands(&mut self) -> Result<Operands> {
        let q = self.floats("q", &[("tokens", None), ("heads", None), ("dim", None)])?;
        let q = required("q", q)?;
        let [rows, heads, dim] = q.shape.map(Some);
        let k_rows = rows.filter(|_| !self.0.contains_key("cu_seqlens_k"));
        let k = required(
            "k",
            self.floats("k", &[("keys", k_rows), ("KV heads", None), ("dim", dim)])?,
        )?;
        let [keys, kv_heads, _] = k.shape.map(Some);
        let v = self.floats("v", &[("keys", keys), ("KV heads", kv_heads), ("V dim", None)])?;
        let v = required("v", v)?;
        let (tokens, heads) = (("tokens", rows), ("heads", heads));
        let d_out = self.floats("d_out", &[tokens, heads, ("V dim", Some(v.shape[2]))])?;
        for (name, array) in [("k", Some(&k)), ("v", Some(&v)), ("d_out", d_out.as_ref())] {
            let dtype = array.map_or(q.dtype, |array| array.dtype);
            ensure!(dtype == q.dtype, "{name} is {dtype}, but q is {}", q.dtype);
        }
        let widen = |array| Array { dtype: DType::F32, ..array };
        let d_lse = self.floats("d_lse", &[heads, tokens])?.map(widen);
        ensure!(d_lse.is_none() || d_out.is_some(), "there is a d_lse but no d_out");
        let sinks = self.floats("sinks", &[heads])?.map(widen);
        Ok(Operands { q, k, v, sinks, d_out, d_lse, seed: 0 })
    }

    fn documents(&mut self, rows: usize, key_rows: usize) -> Result<Documents> {
        let offsets = required("cu_seqlens", self.integers("cu_seqlens")?)?;
        let mut documents = Documents::from_cu_seqlens(&offsets)?.padded_to(rows)?;
        let (used, used_keys) = (self.integers("seqused")?, self.integers("seqused_k")?);
        documents =
            used.iter().try_fold(documents, |documents, used| documents.with_seqused(used))?;
        // Callers of flash-attn pass the keys' lists even when they are the same.
        let key_offsets = self.integers("cu_seqlens_k")?.unwrap_or_else(|| offsets.clone());
        if key_offsets != offsets || key_rows != rows || used_keys.is_some() && used_keys != used {
            documents = documents.with_keys(&key_offsets, key_rows)?;
            documents = used_keys
                .iter()
                .try_fold(documents, |documents, used| documents.with_seqused_k(used))?;
        }
        if let Some(parents) = self.integers("parents")? {
            documents = documents.with_parents(&parents)?;
        }
        if let Some(ranges) = self.ranges()? {
            documents = documents.with_ranges(ranges)?;
        }
        Ok(documents)
    }

    fn ranges(&mut self) -> Result<Option<Vec<MaskRange>>> {
        use RangeKind::{BiCausal, Causal, Full, InverseCausal};
        if !["q_ranges", "k_ranges", "range_kinds"].iter().any(|&name| self.0.contains_key(name)) {
            return Ok(None);
        }
        let kinds = required("range_kinds", self.integers("range_kinds")?)?;
        let mut rows = |name: &str| -> Result<Vec<Range<usize>>> {
            let axes = [("ranges", Some(kinds.len())), ("ends", Some(2))];
            let ends = required(name, self.shaped_integers(name, &axes)?)?;
            let range = |(index, &[start, end]): (usize, &[i64; 2])| {
                let rows = start.try_into().and_then(|start| Ok(start..end.try_into()?));
                rows.map_err(|_| {
                    anyhow!("{name}[{index}] is {start}..{end}, which has a negative row")
                })
            };
            ends.as_chunks().0.iter().enumerate().map(range).collect()
        };
        let rectangles = rows("q_ranges")?.into_iter().zip(rows("k_ranges")?);
        let ranges = rectangles.zip(kinds).enumerate().map(|(index, ((queries, keys), kind))| {
            let kind = match kind {
                0 => Full,
                1 => Causal,
                2 => InverseCausal,
                3 => BiCausal,
                _ => bail!("range_kinds[{index}] is {kind}, but must be from 0 to 3"),
            };
            Ok(MaskRange { queries, keys, kind })
        });
        ranges.collect::<Result<_>>().map(Some)
    }

    /// Takes a tensor and checks its shape. Each axis has a name and, if that is known, a size.
    fn take(
        &mut self,
        name: &str,
        axes: &[(&str, Option<usize>)],
    ) -> Result<Option<TensorView<'a>>> {
        let Some(tensor) = self.0.remove(name) else { return Ok(None) };
        let shape = tensor.shape();
        let fits = |(found, (_, size)): (&usize, &(_, Option<usize>))| {
            size.is_none_or(|size| size == *found)
        };
        if shape.len() != axes.len() || !shape.iter().zip(axes).all(fits) {
            let describe = |(axis, size): &(&str, Option<usize>)| {
                size.map_or(axis.to_string(), |size| format!("{axis} = {size}"))
            };
            let axes = Vec::from_iter(axes.iter().map(describe)).join(", ");
            bail!("{name} has shape {shape:?}, but needs [{axes}]");
        }
        Ok(Some(tensor))
    }

    /// As `take`, for a tensor of floats with up to three axes.
    pub fn floats(&mut self, name: &str, axes: &[(&str, Option<usize>)]) -> Result<Option<Array>> {
        let Some(tensor) = self.take(name, axes)? else { return Ok(None) };
        let (dtype, values) = match tensor.dtype() {
            Dtype::BF16 => (DType::Bf16, decode(&tensor, bf16::from_le_bytes)),
            Dtype::F16 => (DType::F16, decode(&tensor, f16::from_le_bytes)),
            Dtype::F32 => (DType::F32, decode(&tensor, f32::from_le_bytes)),
            other => bail!("{name} is {other}, but must be BF16, F16 or F32"),
        };
        let shape = std::array::from_fn(|axis| tensor.shape().get(axis).copied().unwrap_or(1));
        Ok(Some(Array { values, shape, dtype }))
    }

    fn integers(&mut self, name: &str) -> Result<Option<Vec<i64>>> {
        self.shaped_integers(name, &[("entries", None)])
    }

    fn shaped_integers(
        &mut self,
        name: &str,
        axes: &[(&str, Option<usize>)],
    ) -> Result<Option<Vec<i64>>> {
        let Some(tensor) = self.take(name, axes)? else { return Ok(None) };
        Ok(Some(match tensor.dtype() {
            Dtype::I32 => decode(&tensor, i32::from_le_bytes),
            Dtype::I64 => decode(&tensor, i64::from_le_bytes),
            other => bail!("{name} is {other}, but must be I32 or I64"),
        }))
    }
}

fn decode<const N: usize, T: Into<U>, U>(tensor: &TensorView<'_>, one: fn([u8; N]) -> T) -> Vec<U> {
    tensor.data().as_chunks().0.iter().map(|&bytes| one(bytes).into()).collect()
}

impl Options {
    /// Takes Python's spellings too, and flash-attn's values for an option that is off.
    fn apply(mut self, mut config: Config) -> Result<Config> {
        config.mask.causal = self.take("causal", "true or false")?.unwrap_or(false);
        config.max_logit = self.take("max_logit", "true or false")?.unwrap_or(false);
        let config = config
            .window_left(self.window("window_left")?)
            .window_right(self.window("window_right")?)
            .scale(self.take::<f32>("scale", "a number")?)
            .softcap(self.take::<f32>("softcap", "a number")?.filter(|&cap| cap != 0.0));
        // Hugging Face's libraries note the framework under `format`.
        refuse("options in the metadata", self.0.keys().filter(|&name| name != "format"))?;
        Ok(config)
    }

    fn window(&mut self, name: &str) -> Result<Option<usize>> {
        self.0.retain(|option, text| option != name || text != "-1");
        self.take(name, "a number of keys, or -1")
    }

    fn take<T: FromStr>(&mut self, name: &str, expected: &str) -> Result<Option<T>> {
        let Some(text) = self.0.remove(name).filter(|text| text != "None") else { return Ok(None) };
        let wrong = |_| anyhow!("the option {name} is {text:?}, but must be {expected}");
        text.to_lowercase().parse().map(Some).map_err(wrong)
    }
}
