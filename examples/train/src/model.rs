//! Llama, from ops that have gradients. candle's fused `rms_norm`, `rope` and `softmax_last_dim`
//! have none, and silently cut the graph.

use std::collections::BTreeMap;
use std::f32::consts::TAU;
use std::sync::Arc;

use anyhow::ensure;
use candle_core::{D, DType, Device, Result, Tensor};
use candle_nn::ops::{log_softmax, rms_norm_slow};
use ringattn::Config;
use ringattn::candle::Tape;
use ringattn::train::Targets;
use serde::Deserialize;

/// The fields of `config.json` that matter.
#[derive(Clone, Deserialize)]
pub struct Architecture {
    model_type: String,
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rms_norm_eps: f32,
    rope_theta: Option<f32>,
    #[serde(alias = "rope_scaling")]
    rope_parameters: Option<Rope>,
    #[serde(default)]
    tie_word_embeddings: bool,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    mlp_bias: bool,
}

#[derive(Clone, Deserialize)]
#[serde(tag = "rope_type", rename_all = "lowercase")]
enum Rope {
    Default {
        rope_theta: Option<f32>,
    },
    Llama3 {
        rope_theta: Option<f32>,
        factor: f32,
        low_freq_factor: f32,
        high_freq_factor: f32,
        original_max_position_embeddings: f32,
    },
}

impl Architecture {
    pub fn check(&self) -> anyhow::Result<()> {
        ensure!(self.model_type == "llama", "its type is {}, and not llama", self.model_type);
        ensure!(!self.attention_bias && !self.mlp_bias, "biases are not supported");
        ensure!(self.num_attention_heads > 0, "it has no attention heads");
        Ok(())
    }

    fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    fn head_dim(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    pub fn attention(&self) -> Config {
        Config::new(self.num_attention_heads, self.kv_heads(), self.head_dim()).causal()
    }

    fn output_layer(&self) -> &'static str {
        if self.tie_word_embeddings { "model.embed_tokens" } else { "lm_head" }
    }

    /// The name and shape of each weight.
    pub fn parameters(&self) -> BTreeMap<String, Vec<usize>> {
        let (hidden, inner) = (self.hidden_size, self.intermediate_size);
        let [q, kv] = [self.num_attention_heads, self.kv_heads()].map(|n| n * self.head_dim());
        let of_layer = [
            ("input_layernorm", vec![hidden]),
            ("self_attn.q_proj", vec![q, hidden]),
            ("self_attn.k_proj", vec![kv, hidden]),
            ("self_attn.v_proj", vec![kv, hidden]),
            ("self_attn.o_proj", vec![hidden, q]),
            ("post_attention_layernorm", vec![hidden]),
            ("mlp.gate_proj", vec![inner, hidden]),
            ("mlp.up_proj", vec![inner, hidden]),
            ("mlp.down_proj", vec![hidden, inner]),
        ];
        let layers = (0..self.num_hidden_layers).flat_map(|layer| {
            of_layer.clone().map(|(name, shape)| (format!("model.layers.{layer}.{name}"), shape))
        });
        let others = [
            ("model.embed_tokens".into(), vec![self.vocab_size, hidden]),
            ("model.norm".into(), vec![hidden]),
            (self.output_layer().into(), vec![self.vocab_size, hidden]),
        ];
        layers.chain(others).map(|(name, shape)| (name + ".weight", shape)).collect()
    }

    /// The angle by which each pair of a head's elements rotates from one position to the next.
    fn rope_frequencies(&self) -> Vec<f32> {
        let theta = match self.rope_parameters {
            Some(Rope::Default { rope_theta } | Rope::Llama3 { rope_theta, .. }) => rope_theta,
            None => None,
        };
        let (theta, pairs) = (theta.or(self.rope_theta).unwrap_or(1e4), self.head_dim() / 2);
        let frequencies = (0..pairs).map(|pair| theta.powf(-(pair as f32) / pairs as f32));
        let scaled = frequencies.map(|frequency| match self.rope_parameters {
            Some(Rope::Llama3 {
                factor,
                low_freq_factor: low,
                high_freq_factor: high,
                original_max_position_embeddings: context,
                ..
            }) => {
                let kept = ((context * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            }
            _ => frequency,
        });
        scaled.collect()
    }
}

/// Maps q, k and v, each `[rows, heads, dim]`, to out.
pub type Attend = dyn Fn(&Tape, [&Tensor; 3]) -> Result<Tensor> + Send + Sync;

pub struct Llama {
    pub architecture: Architecture,
    /// They are in f32, as are the norms and the residual stream.
    pub weights: BTreeMap<String, Tensor>,
    /// The type of matrix products and attention.
    pub dtype: DType,
    pub device: Device,
    /// Whether each layer is a checkpoint.
    pub recompute: bool,
}

/// The cosines and sines by which each row's heads rotate.
#[derive(Clone)]
struct Rotation([Tensor; 2]);

impl Rotation {
    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        let (Self([cos, sin]), halves) = (self, x.chunk(2, D::Minus1)?);
        let turned = Tensor::cat(&[&halves[1].neg()?, &halves[0]], D::Minus1)?;
        x.broadcast_mul(cos)? + turned.broadcast_mul(sin)?
    }
}

impl Llama {
    /// The last hidden state of each row. Only `attend` looks at other rows, so `tokens` may be any
    /// part of a sequence.
    pub fn forward(
        self: &Arc<Self>,
        tape: &Tape,
        tokens: &[u32],
        positions: &[u32],
        attend: Arc<Attend>,
    ) -> Result<Tensor> {
        let frequencies = Tensor::new(self.architecture.rope_frequencies(), &self.device)?;
        let positions = Tensor::new(positions, &self.device)?.to_dtype(DType::F32)?;
        let angles = positions.reshape(((), 1, 1))?.broadcast_mul(&frequencies)?;
        let angles = Tensor::cat(&[&angles, &angles], D::Minus1)?;
        let rotation = Rotation([angles.cos()?, angles.sin()?]);

        let mut x =
            self.weight("model.embed_tokens").embedding(&Tensor::new(tokens, &self.device)?)?;
        for index in 0..self.architecture.num_hidden_layers {
            let (model, rotation, attend) = (self.clone(), rotation.clone(), attend.clone());
            let layer = move |tape: &Tape, [x]: [&Tensor; 1]| {
                Ok([model.layer(index, x, &rotation, |qkv| attend(tape, qkv))?])
            };
            [x] = if self.recompute { tape.checkpoint([&x], layer)? } else { layer(tape, [&x])? };
        }
        self.norm("model.norm", &x)
    }

    fn layer(
        &self,
        index: usize,
        x: &Tensor,
        rotation: &Rotation,
        attend: impl Fn([&Tensor; 3]) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let name = |part| format!("model.layers.{index}.{part}");
        let linear = |part, input: &Tensor| self.linear(&name(part), input);

        let normed = self.norm(&name("input_layernorm"), x)?;
        let by_head = (x.dim(0)?, (), self.architecture.head_dim());
        let project = |part| linear(part, &normed)?.reshape(by_head);
        let q = rotation.apply(&project("self_attn.q_proj")?)?.to_dtype(self.dtype)?;
        let k = rotation.apply(&project("self_attn.k_proj")?)?.to_dtype(self.dtype)?;
        let v = project("self_attn.v_proj")?.to_dtype(self.dtype)?;
        let x = (x + linear("self_attn.o_proj", &attend([&q, &k, &v])?.flatten_from(1)?)?)?;

        let normed = self.norm(&name("post_attention_layernorm"), &x)?;
        let gate = linear("mlp.gate_proj", &normed)?.silu()?;
        x + linear("mlp.down_proj", &(gate * linear("mlp.up_proj", &normed)?)?)?
    }

    /// The log-probability of each target. Rows without one get no logits.
    pub fn log_probabilities(&self, hidden: &Tensor, targets: &Targets) -> Result<Tensor> {
        if targets.is_empty() {
            return Tensor::zeros(0, DType::F32, &self.device);
        }
        let rows = hidden.index_select(&Tensor::new(targets.rows(), &self.device)?, 0)?;
        let logits = self.linear(self.architecture.output_layer(), &rows)?;
        let tokens = Tensor::new(targets.tokens(), &self.device)?.unsqueeze(1)?;
        log_softmax(&logits, 1)?.gather(&tokens, 1)?.squeeze(1)
    }

    fn weight(&self, name: &str) -> &Tensor {
        &self.weights[&format!("{name}.weight")]
    }

    fn linear(&self, name: &str, x: &Tensor) -> Result<Tensor> {
        let weight = self.weight(name).to_dtype(self.dtype)?;
        x.to_dtype(self.dtype)?.matmul(&weight.t()?)?.to_dtype(DType::F32)
    }

    fn norm(&self, name: &str, x: &Tensor) -> Result<Tensor> {
        rms_norm_slow(x, self.weight(name), self.architecture.rms_norm_eps)
    }
}
