//! Weights and a tokenizer: from a folder, from the hub, or at random.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::{DType, Device, Tensor};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokenizers::{EncodeOptions, Tokenizer};

use crate::model::Architecture;

pub const TINY_CONFIG: &str = r#"{
    "model_type": "llama", "vocab_size": 256, "hidden_size": 64, "intermediate_size": 128,
    "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5
}"#;

pub struct Checkpoint {
    pub architecture: Architecture,
    /// In f32 on the CPU. Sorted, so that every rank lists them in the same order.
    pub weights: BTreeMap<String, Tensor>,
    /// Without one, tokens are bytes.
    tokenizer: Option<Tokenizer>,
}

impl Checkpoint {
    pub fn tiny(seed: u64) -> Result<Self> {
        let architecture: Architecture = serde_json::from_str(TINY_CONFIG)?;
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut weights = BTreeMap::new();
        for (name, shape) in architecture.parameters() {
            let range = if shape.len() == 1 { 0.9..1.1 } else { -0.1..0.1_f32 };
            let values = (0..shape.iter().product()).map(|_| random.random_range(range.clone()));
            weights.insert(name, Tensor::from_iter(values, &Device::Cpu)?.reshape(shape)?);
        }
        Ok(Self { architecture, weights, tokenizer: None })
    }

    pub fn load(model: &str) -> Result<Self> {
        let architecture: Architecture = read_json(&find(model, "config.json")?)?;
        architecture.check()?;
        let tokenizer = tokenizers::from_file(find(model, "tokenizer.json")?)
            .map_err(|error| anyhow!("tokenizer.json: {error}"))?;

        let mut stored = HashMap::new();
        for file in weight_files(model)? {
            let tensors = candle_core::safetensors::load(&file, &Device::Cpu).map_err(plain);
            stored.extend(tensors.with_context(|| file.display().to_string())?);
        }
        let mut weights = BTreeMap::new();
        for (name, shape) in architecture.parameters() {
            let weight = stored.remove(&name).with_context(|| format!("{name} is missing"))?;
            ensure!(weight.dims() == shape, "{name} is {:?}, but must be {shape:?}", weight.dims());
            weights.insert(name, weight.to_dtype(DType::F32)?);
        }
        Ok(Self { architecture, weights, tokenizer: Some(tokenizer) })
    }

    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        let Some(tokenizer) = &self.tokenizer else {
            return Ok(text.bytes().map(u32::from).collect());
        };
        let encodings = tokenizer.encode(text, &EncodeOptions::default()).wait();
        Ok(encodings.map_err(|error| anyhow!(error))?[0].ids().to_vec())
    }
}

/// `model` is on the hub if it reads `owner/name` and `owner` is no folder here.
fn find(model: &str, file: &str) -> Result<PathBuf> {
    ensure!(Path::new(file).file_name() == Some(file.as_ref()), "{file} is no plain file name");
    let on_hub = model.split_once('/').filter(|(owner, name)| {
        !owner.is_empty() && !name.contains('/') && !Path::new(owner).exists()
    });
    if let Some((owner, name)) = on_hub {
        return fetch(owner, name, file);
    }
    let path = Path::new(model).join(file);
    ensure!(path.is_file(), "there is no file {}", path.display());
    Ok(path)
}

#[cfg(feature = "candle")]
fn fetch(owner: &str, name: &str, file: &str) -> Result<PathBuf> {
    Ok(hf_hub::HFClientSync::new()?.model(owner, name).download_file().filename(file).send()?)
}

#[cfg(not(feature = "candle"))]
fn fetch(owner: &str, name: &str, _file: &str) -> Result<PathBuf> {
    anyhow::bail!("{owner}/{name} is no folder, and a download needs the feature `candle`")
}

fn weight_files(model: &str) -> Result<Vec<PathBuf>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }

    find(model, "model.safetensors").map(|file| vec![file]).or_else(|no_single_file| {
        let index = find(model, "model.safetensors.index.json").map_err(|_| no_single_file)?;
        let files = BTreeSet::from_iter(read_json::<Index>(&index)?.weight_map.into_values());
        files.iter().map(|file| find(model, file)).collect()
    })
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_slice(&std::fs::read(path)?).with_context(|| path.display().to_string())
}

/// The message without the backtrace that candle may append.
fn plain(error: candle_core::Error) -> anyhow::Error {
    anyhow!("{}", error.to_string().lines().next().unwrap_or_default())
}
