//! Micro-batches of even cost.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use super::{check_index, check_length, check_rank_count, select_rows};
use crate::config::check_layers;
use crate::rows::Rows;
use crate::sharding::costs::Costs;
use crate::{Config, Documents, Error, Result};

/// A step's documents, divided into equally many micro-batches for each group.
///
/// Each micro-batch keeps to a token budget, and their attention costs are about even. A shared
/// prefix stays with its completions. Every rank derives the same partition from the same
/// arguments.
///
/// ```
/// use ringattn::{Config, Documents, train::Partition};
///
/// let documents = Documents::from_lengths(&[60, 10, 50, 30, 20])?;
/// let partition = Partition::new(&documents, &[&Config::new(8, 2, 64).causal()], 100, 2)?;
/// assert_eq!(partition.micro_batches(0)?[0].indices(), [2, 3, 4]); // 1,950 query-key pairs
/// assert_eq!(partition.micro_batches(1)?[0].indices(), [0, 1]); // 1,885
/// # Ok::<(), ringattn::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Partition {
    groups: Vec<Vec<MicroBatch>>,
}

/// Documents that run together.
///
/// If there are too few to go round, it may have no token. It then has one row of padding, so that
/// a model runs on it as on any other, in step with the other groups, and learns nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MicroBatch {
    indices: Vec<usize>,
    documents: Documents,
    source_rows: Rows,
    source_row_count: usize,
}

/// Documents that must stay together, or all of a micro-batch's.
#[derive(Clone, Default)]
struct Load {
    documents: Vec<usize>,
    tokens: usize,
    cost: u128,
}

impl Load {
    fn add(&mut self, documents: &[usize], tokens: usize, cost: u128) {
        self.documents.extend(documents);
        self.tokens += tokens;
        self.cost += cost;
    }
}

impl Partition {
    /// `layers` are the model's kinds of attention. `token_budget` bounds a micro-batch, which all
    /// ranks of a group share.
    pub fn new(
        documents: &Documents,
        layers: &[&Config],
        token_budget: usize,
        groups: usize,
    ) -> Result<Self> {
        let keys: Vec<usize> = (0..documents.count()).collect();
        Self::keeping_together(documents, &keys, layers, token_budget, groups)
    }

    /// As [`new`](Self::new), but documents with equal `keys` stay together too, such as the
    /// chosen and the rejected answer of a pair.
    pub fn keeping_together(
        documents: &Documents,
        keys: &[usize],
        layers: &[&Config],
        token_budget: usize,
        groups: usize,
    ) -> Result<Self> {
        check_rank_count("the number of groups", groups)?;
        check_length("the number of keys", keys.len(), "documents", documents.count())?;
        if documents.has_separate_keys() {
            return Err(Error::Unsupported("micro-batches with separate key offsets".into()));
        }
        check_layers(layers)?;
        let mut bundles = bundle(documents, keys, &Costs::new(documents, layers));
        bundles.sort_by_key(|bundle| Reverse((bundle.tokens, bundle.cost)));
        if let Some(largest) = bundles.first().filter(|bundle| bundle.tokens > token_budget) {
            let (tokens, document) = (largest.tokens, largest.documents[0]);
            let expected = format!("at least {tokens}, for document {document} and its companions");
            return Err(Error::invalid("the token budget", token_budget, expected));
        }

        let mut per_group =
            documents.tokens().div_ceil(token_budget.max(1)).div_ceil(groups).max(1);
        let mut loads = loop {
            match fill_loads(&bundles, per_group * groups, token_budget) {
                Some(loads) => break loads,
                // Growing by a share keeps the number of attempts small at any size.
                None => per_group += 1 + per_group / 32,
            }
        };

        // Micro-batches of like cost run at the same time, and dealing to and fro evens out the
        // groups' totals.
        loads.sort_by_key(|load| Reverse(load.cost));
        let mut dealt = vec![Vec::with_capacity(per_group); groups];
        let to_and_fro = (0..groups).chain((0..groups).rev()).cycle();
        for (load, group) in loads.into_iter().zip(to_and_fro) {
            dealt[group].push(MicroBatch::new(documents, load.documents)?);
        }
        Ok(Self { groups: dealt })
    }

    /// The micro-batches of `group`: at least one, and as many as each other group has.
    pub fn micro_batches(&self, group: usize) -> Result<&[MicroBatch]> {
        check_index("group", group, self.groups.len())?;
        Ok(&self.groups[group])
    }

    /// Where each document went. With results listed group by group and micro-batch by
    /// micro-batch, that of document `i` is at `inverse_order()[i]`.
    pub fn inverse_order(&self) -> Vec<usize> {
        let order = self.groups.iter().flatten().flat_map(MicroBatch::indices);
        let mut inverse = vec![0; order.clone().count()];
        for (place, &document) in order.enumerate() {
            inverse[document] = place;
        }
        inverse
    }
}

impl MicroBatch {
    fn new(source: &Documents, mut indices: Vec<usize>) -> Result<Self> {
        indices.sort_unstable();
        let mut documents = source.select(&indices)?;
        let mut source_rows =
            Rows::from_iter(indices.iter().map(|&index| source.query_rows_of(index)));
        // A copy of a real row holds values that any model can take.
        if let Some(row) = source.real_rows().iter().next().filter(|_| documents.tokens() == 0) {
            (documents, source_rows) = (documents.padded_to(1)?, (row..row + 1).into());
        }
        Ok(Self { indices, documents, source_rows, source_row_count: source.rows() })
    }

    /// Which of the step's documents these are, in ascending order.
    pub fn indices(&self) -> &[usize] {
        &self.indices
    }

    /// These documents packed tightly on their own, with their parents and masks.
    pub fn documents(&self) -> &Documents {
        &self.documents
    }

    /// Picks these documents' rows from `values`, which holds equally many elements, often one, for
    /// each row of the step's documents. The row of padding gets the step's first token's.
    pub fn select<T: Clone>(&self, values: &[T]) -> Result<Vec<T>> {
        select_rows(values, self.source_row_count, &self.source_rows)
    }
}

/// Joins each document to its parent and to those with its key.
fn bundle(documents: &Documents, keys: &[usize], costs: &Costs) -> Vec<Load> {
    fn find(leaders: &mut [usize], mut document: usize) -> usize {
        while leaders[document] != document {
            leaders[document] = leaders[leaders[document]];
            document = leaders[document];
        }
        document
    }

    let mut leaders: Vec<usize> = (0..keys.len()).collect();
    let mut first_with_key = HashMap::new();
    for (document, key) in keys.iter().enumerate() {
        let partner = *first_with_key.entry(key).or_insert(document);
        for other in documents.parent(document).into_iter().chain([partner]) {
            let (ours, theirs) = (find(&mut leaders, document), find(&mut leaders, other));
            leaders[ours.max(theirs)] = ours.min(theirs);
        }
    }
    let mut bundles = vec![Load::default(); keys.len()];
    for document in 0..keys.len() {
        let tokens = documents.queries(document);
        bundles[find(&mut leaders, document)].add(&[document], tokens.len(), costs.of(tokens));
    }
    bundles.retain(|bundle| !bundle.documents.is_empty());
    bundles
}

/// Puts each bundle, longest first, into the cheapest of `count` loads that has room for it.
fn fill_loads(bundles: &[Load], count: usize, budget: usize) -> Option<Vec<Load>> {
    let mut loads = vec![Load::default(); count];
    let mut by_cost = BinaryHeap::from_iter((0..count).map(|load| Reverse((0, load))));
    // A load that has taken a bundle waits here, until the bundles are short enough for its room.
    let mut by_room = BinaryHeap::<(usize, usize)>::new();
    for bundle in bundles {
        while let Some(&(_, load)) = by_room.peek().filter(|(room, _)| *room >= bundle.tokens) {
            by_room.pop();
            by_cost.push(Reverse((loads[load].cost, load)));
        }
        let Reverse((_, load)) = by_cost.pop()?;
        loads[load].add(&bundle.documents, bundle.tokens, bundle.cost);
        by_room.push((budget - loads[load].tokens, load));
    }
    Some(loads)
}
