//! From paragraphs to each task's documents.
//!
//! Plain text has no preferences or rewards, so they are made up: the first third of a paragraph is
//! the prompt, its true ending is the best answer, and worse answers have that ending backwards.

use anyhow::{Context, Result, ensure};
use ringattn::Documents;

use crate::checkpoint::Checkpoint;
use crate::{Options, Task};

/// The fewest tokens that make a prompt and an answer.
pub const SHORTEST: usize = 3;
const NO_LABEL: i64 = -100;
const COMPLETIONS: usize = 4;

/// One document of a step.
#[derive(Clone, Default)]
pub struct Passage {
    pub tokens: Vec<u32>,
    /// How many tokens at the start are not learned.
    prompt: usize,
    /// How many documents earlier its shared prompt is, if it has one.
    parent_distance: Option<usize>,
    /// How far its reward is from that of the prompt's other completions, in standard deviations.
    pub advantage: f32,
}

pub fn read_text(options: &Options) -> Result<String> {
    let Some(path) = &options.text else { return Ok(include_str!("../sample.txt").into()) };
    let text = std::fs::read_to_string(path);
    let text = text.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(!text.trim().is_empty(), "{} has no text", path.display());
    Ok(text.replace("\r\n", "\n"))
}

pub fn paragraphs(text: &str, checkpoint: &Checkpoint, max_tokens: usize) -> Result<Vec<Vec<u32>>> {
    let mut paragraphs = Vec::new();
    for paragraph in text.split("\n\n") {
        let tokens = checkpoint.tokenize(paragraph.trim())?;
        let parts = tokens.chunks(max_tokens).filter(|part| part.len() >= SHORTEST);
        paragraphs.extend(parts.map(<[u32]>::to_vec));
    }
    ensure!(!paragraphs.is_empty(), "the text has no paragraph of {SHORTEST} tokens or more");
    Ok(paragraphs)
}

impl Task {
    /// The documents of one sample.
    pub fn passages(self, paragraph: &[u32]) -> Vec<Passage> {
        let (prompt, ending) = paragraph.split_at(paragraph.len() / 3);
        let reversed_from = |start: usize| {
            let mut answer = ending.to_vec();
            answer[start..].reverse();
            answer
        };
        let passage = |tokens, prompt| Passage { tokens, prompt, ..Passage::default() };
        match self {
            Self::Sft => vec![passage(paragraph.to_vec(), 0)],
            Self::Dpo => [ending, &reversed_from(0)]
                .map(|answer| passage([prompt, answer].concat(), prompt.len()))
                .into(),
            Self::Grpo => {
                let right_tokens = |index| ending.len() * index / (COMPLETIONS - 1);
                let rewards = Vec::from_iter((0..COMPLETIONS).map(|i| right_tokens(i) as f32));
                let completions = standardised(&rewards).into_iter().enumerate();
                let completions = completions.map(|(index, advantage)| Passage {
                    parent_distance: Some(index + 1),
                    advantage,
                    ..passage(reversed_from(right_tokens(index)), 0)
                });
                [passage(prompt.to_vec(), prompt.len())].into_iter().chain(completions).collect()
            }
        }
    }

    /// The rows of a micro-batch. DPO's chosen answers go in the first, and its rejected ones in the
    /// second.
    pub fn rows(self, passages: &[&Passage]) -> Result<Vec<Row>> {
        let rows = if self == Self::Dpo { 2 } else { 1 };
        (0..rows).map(|row| Row::pack(passages.iter().copied().skip(row).step_by(rows))).collect()
    }

    /// How many terms of the loss a micro-batch has, for the tasks that have one for each answer.
    pub fn answers(self, documents: usize) -> Option<usize> {
        match self {
            Self::Sft => None,
            Self::Dpo => Some(documents / 2),
            Self::Grpo => Some(documents / (1 + COMPLETIONS) * COMPLETIONS),
        }
    }
}

fn standardised(values: &[f32]) -> Vec<f32> {
    let count = values.len() as f32;
    let mean = values.iter().sum::<f32>() / count;
    let variance = values.iter().map(|value| (value - mean).powi(2)).sum::<f32>() / count;
    values.iter().map(|value| (value - mean) / variance.sqrt()).collect()
}

/// Documents, packed into one sequence.
pub struct Row {
    pub documents: Documents,
    pub tokens: Vec<u32>,
    pub labels: Vec<i64>,
    /// One for each document.
    pub advantages: Vec<f32>,
}

impl Row {
    pub fn pack<'a>(passages: impl IntoIterator<Item = &'a Passage>) -> Result<Self> {
        let (mut lengths, mut parents, mut advantages) = (Vec::new(), Vec::new(), Vec::new());
        let (mut tokens, mut labels) = (Vec::new(), Vec::new());
        for (index, passage) in passages.into_iter().enumerate() {
            lengths.push(passage.tokens.len());
            parents.push(passage.parent_distance.map_or(-1, |distance| (index - distance) as i64));
            advantages.push(passage.advantage);
            tokens.extend(&passage.tokens);
            labels.extend(vec![NO_LABEL; passage.prompt]);
            labels.extend(passage.tokens[passage.prompt..].iter().copied().map(i64::from));
        }
        let documents = Documents::from_lengths(&lengths)?.with_parents(&parents)?;
        Ok(Self { documents, tokens, labels, advantages })
    }
}
