//! What each row must predict.

use std::iter::successors;

use super::check_length;
use crate::documents::wide;
use crate::{Documents, Error, Group, Result, Sharding};

/// Next-token targets, as parallel lists in ascending order of rows. A row may have none, or
/// several: the last row of a shared prompt predicts the first token of each completion.
///
/// Make them for the whole sequence, then [`shard`](Self::shard) them. A shift after sharding
/// would lose the target at the end of each run of rows.
///
/// ```
/// use ringattn::{Documents, train::Targets};
///
/// let targets = Targets::next_token(&Documents::from_lengths(&[3, 2])?, &[1, 2, 3, 7, 8])?;
/// assert_eq!((targets.rows(), targets.tokens()), (&[0, 1, 3][..], &[2, 3, 8][..]));
/// assert_eq!(targets.dense(-100)?, [2, 3, -100, 8, -100]);
/// # Ok::<(), ringattn::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Targets {
    rows: Vec<u32>,
    tokens: Vec<u32>,
    documents: Vec<u32>,
    source: Documents,
    /// The rows of the tensors that `rows` indexes, padding included.
    row_count: usize,
    sharded: bool,
}

/// A row, the token it predicts, and that token's document.
type Target = (u32, u32, u32);

impl Targets {
    /// `labels[row]` is the row's own token, unshifted, or negative (such as -100) if it is not to
    /// be learned. Each label becomes a target of the row before it in its document or, for a
    /// first token, of its parent's last row. Padding has none.
    ///
    /// A label is dropped if the row before it sees it, in a prefix-LM prefix or in bidirectional
    /// rows, and so are all of a noised copy's. Under ranges or a block-causal config, leave such
    /// labels out yourself. Labels in a shared prefix count once, however many children it has.
    pub fn next_token<I: Copy + TryInto<i128>>(
        documents: &Documents,
        labels: &[I],
    ) -> Result<Self> {
        check_length("the length of labels", labels.len(), "rows", documents.rows())?;
        let mut targets = Vec::new();
        for document in (0..documents.count()).filter(|&index| documents.original(index).is_none())
        {
            let rows = documents.query_rows_of(document);
            let open_end = rows.start + documents.prefix_lm_length(document);
            let runs = documents.bidirectional_rows(document);
            let is_inside_a_run = |row: u32| {
                let next = runs.get(runs.partition_point(|run| run.end <= row));
                next.is_some_and(|run| run.start < row)
            };
            for row in rows.clone() {
                let label = wide(labels[row as usize]);
                let predictor = if row == rows.start {
                    last_row_of_ancestors(documents, document)
                } else {
                    (row >= open_end && !is_inside_a_run(row)).then(|| row - 1)
                };
                let Some(predictor) = predictor.filter(|_| label >= 0) else { continue };
                let too_large = |_| Error::entry("labels", row as usize, label, "below 2^32");
                targets.push((predictor, label.try_into().map_err(too_large)?, document as u32));
            }
        }
        targets.sort_by_key(|&(row, ..)| row);
        Ok(Self::new(documents, documents.rows(), targets))
    }

    fn new(source: &Documents, row_count: usize, list: impl IntoIterator<Item = Target>) -> Self {
        let (rows, tokens, documents) = list.into_iter().collect();
        Self { rows, tokens, documents, source: source.clone(), row_count, sharded: false }
    }

    /// The targets of `rank`'s rows, which they index as that rank's tensors hold them.
    pub fn shard(&self, sharding: &Sharding, rank: usize) -> Result<Self> {
        if self.sharded {
            return Err(Error::invalid("the list of targets", "a shard", "that of all rows"));
        }
        if sharding.documents() != &self.source {
            return Err(Error::invalid("the sharding", "of other documents", "of the targets'"));
        }
        let first_from = |row| self.rows.partition_point(|&other| other < row);
        let held = sharding.held_by(rank)?.located_runs().flat_map(|(run, local)| {
            (first_from(run.start)..first_from(run.end)).map(move |target| {
                (self.rows[target] - run.start + local, self.tokens[target], self.documents[target])
            })
        });
        Ok(Self { sharded: true, ..Self::new(&self.source, sharding.rows_per_rank(), held) })
    }

    /// The number of targets.
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// Whether there is no target, as on a rank whose rows are all prompt.
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// The row that predicts each target. Only these rows need logits.
    pub fn rows(&self) -> &[u32] {
        &self.rows
    }

    /// The token of each target.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The document that each target's token is in.
    pub fn documents(&self) -> &[u32] {
        &self.documents
    }

    /// One shifted label for each row, or `ignore`. Fails if a row has several targets.
    pub fn dense(&self, ignore: i64) -> Result<Vec<i64>> {
        if let Some([row, _]) = self.rows.array_windows().find(|[row, next]| row == next) {
            let what = format!("one label for each row, when row {row} has several targets");
            return Err(Error::Unsupported(what));
        }
        let mut labels = vec![ignore; self.row_count];
        for (&row, &token) in self.rows.iter().zip(&self.tokens) {
            labels[row as usize] = token.into();
        }
        Ok(labels)
    }

    /// Sums one value for each target, such as its log-probability, by document and over the
    /// group's ranks. Collective, and every rank gets the same sums.
    ///
    /// When each rank goes on to compute the same loss, the gradient of value `i` is that of sum
    /// `documents()[i]`, with no communication.
    pub fn document_sums(&self, group: &Group, values: &[f32]) -> Result<Vec<f64>> {
        let mut sums = vec![0.0; group.guard(|| self.check_summands(group, values.len()))?];
        for (&document, &value) in self.documents.iter().zip(values) {
            sums[document as usize] += f64::from(value);
        }
        group.sum_scalars(&mut sums)?;
        Ok(sums)
    }

    /// Checks the arguments of a sum by document, and returns the number of documents.
    pub(crate) fn check_summands(&self, group: &Group, values: usize) -> Result<usize> {
        if group.size() > 1 && !self.sharded {
            return Err(Error::invalid("the list of targets", "that of all rows", "a shard"));
        }
        check_length("the number of values", values, "targets", self.len())?;
        Ok(self.source.count())
    }

    pub(super) fn row_count(&self) -> usize {
        self.row_count
    }
}

fn last_row_of_ancestors(documents: &Documents, document: usize) -> Option<u32> {
    successors(documents.parent(document), |&ancestor| documents.parent(ancestor))
        .find_map(|ancestor| documents.query_rows_of(ancestor).next_back())
}
