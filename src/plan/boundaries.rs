//! Where documents or samples lie, among all tokens and among the rows of one launch.

use std::ops::Range;

use super::holding::Placed;

/// Says which document, or which sample, each token belongs to.
#[derive(Debug, Default)]
pub(super) struct Boundaries {
    /// The end of each run of tokens, ascending, and the id of the document or sample that has it.
    /// A run starts where the one before it ends.
    ends: Vec<(u32, u32)>,
}

impl Boundaries {
    pub fn reserve(&mut self, count: usize) {
        self.ends.reserve(count);
    }

    pub fn push(&mut self, tokens: Range<u32>, id: u32) {
        match self.ends.last_mut() {
            _ if tokens.is_empty() => {}
            Some((end, last)) if *last == id => *end = tokens.end,
            _ => self.ends.push((tokens.end, id)),
        }
    }

    /// The longest runs of `placed`'s rows that lie in one document or sample.
    pub fn runs(&self, placed: Placed<'_>) -> Vec<Range<u32>> {
        let (mut runs, mut last_id) = (Vec::<Range<u32>>::new(), None);
        for (mut left, mut local) in placed.tokens.located_runs() {
            let first = self.ends.partition_point(|&(end, _)| end <= left.start);
            for &(end, id) in &self.ends[first..] {
                let count = end.min(left.end) - left.start;
                for rows in placed.rows.select(local..local + count) {
                    let is_alike = last_id.replace(id) == Some(id);
                    match runs.last_mut() {
                        Some(last) if is_alike && last.end == rows.start => last.end = rows.end,
                        _ => runs.push(rows),
                    }
                }
                (left.start, local) = (left.start + count, local + count);
                if left.is_empty() {
                    break;
                }
            }
        }
        runs
    }
}
