//! Random documents under random masks, and the pairs that are visible by brute force.

use std::collections::BTreeSet;
use std::ops::Range;

use proptest::prelude::{Just, Strategy as Generator, any};
use proptest::{collection, option, prop_oneof};

use crate::{Config, Documents, Mask, MaskRange, RangeKind};

pub type Pairs = BTreeSet<(usize, usize)>;

#[derive(Clone, Debug)]
pub struct Document {
    /// Its queries and its keys.
    pub rows: [Range<usize>; 2],
    pub parent: Option<usize>,
    is_copy: bool,
    open_prefix: usize,
}

#[derive(Clone, Debug)]
pub struct Case {
    pub documents: Vec<Document>,
    crosses: bool,
    mask: Mask,
    bidirectional: Vec<Range<usize>>,
    ranges: Option<Vec<MaskRange>>,
}

fn mask() -> impl Generator<Value = Mask> {
    let window = || option::weighted(0.4, prop_oneof![9 => 0..12usize, 1 => Just(usize::MAX)]);
    let size = || option::weighted(0.3, prop_oneof![19 => 1..9usize, 1 => Just(usize::MAX)]);
    (any::<bool>(), size(), window(), window(), size(), size()).prop_map(
        |(causal, block, window_left, window_right, global, chunk)| {
            let global_tokens = global.unwrap_or(0);
            Mask { causal, block, window_left, window_right, global_tokens, chunk }
        },
    )
}

/// Some of `rows`, perhaps none.
fn part_of(rows: &Range<usize>, ends: [usize; 2]) -> Range<usize> {
    let [first, second] = ends.map(|end| rows.start + end % (rows.len() + 1));
    first.min(second)..first.max(second)
}

pub fn case() -> impl Generator<Value = Case> {
    let length = || prop_oneof![0..3usize, 0..25usize];
    let choices = || proptest::array::uniform7(0..10_000usize);
    let documents = collection::vec((length(), length(), choices()), 0..6);
    let ranges = option::weighted(0.4, collection::vec(choices(), 0..30));
    (documents, any::<[bool; 5]>(), mask(), ranges).prop_map(|(drawn, features, mask, ranges)| {
        let [crosses, shares, copies, opens, has_images] = features;
        let (documents, bidirectional) = Default::default();
        let crosses = crosses && !shares;
        let mut case = Case { documents, crosses, mask, bidirectional, ranges: None };
        for (index, (queries, keys, [parent, copy, open, ends @ ..])) in
            drawn.into_iter().enumerate()
        {
            let parent = (parent % (index + 1)).checked_sub(1);
            let parent = parent.filter(|&parent| shares && !case.documents[parent].is_copy);
            let original = parent.filter(|_| copies && copy % 2 == 0);
            let queries = original.map_or(queries, |at| case.documents[at].rows[0].len());
            let lengths = [queries, if crosses { keys } else { queries }];
            let rows = [0, 1].map(|side| {
                let start = case.documents.last().map_or(0, |last| last.rows[side].end);
                start..start + lengths[side]
            });
            let is_copy = original.is_some();
            if has_images && !crosses && !is_copy {
                let first = part_of(&rows[0], [ends[0], ends[1]]);
                let second = part_of(&(first.end..rows[0].end), [ends[2], ends[3]]);
                case.bidirectional.extend([first, second]);
            }
            let open_prefix = if opens && !is_copy { open % (lengths[1] + 1) } else { 0 };
            case.documents.push(Document { rows, parent, is_copy, open_prefix });
        }
        let ranges = ranges.filter(|_| !case.documents.is_empty());
        case.ranges = ranges.map(|drawn| drawn.into_iter().map(|one| case.range(one)).collect());
        case
    })
}

impl Case {
    fn range(&self, [document, source, kind, ends @ ..]: [usize; 7]) -> MaskRange {
        use RangeKind::*;
        let lineage = self.lineage(document % self.documents.len());
        let [document, source] = [0, source % lineage.len()].map(|at| &self.documents[lineage[at]]);
        MaskRange::new(
            part_of(&document.rows[0], [ends[0], ends[1]]),
            part_of(&source.rows[1], [ends[2], ends[3]]),
            [Full, Causal, InverseCausal, BiCausal][kind % 4],
        )
    }

    /// The document, then its ancestors.
    pub fn lineage(&self, document: usize) -> Vec<usize> {
        std::iter::successors(Some(document), |&at| self.documents[at].parent).collect()
    }

    pub fn build(&self) -> (Documents, Config) {
        let column = |pick: fn(&Document) -> i64| Vec::from_iter(self.documents.iter().map(pick));
        let mut documents = Documents::from_lengths(&column(|one| one.rows[0].len() as i64));
        if self.crosses {
            let keys = Documents::from_lengths(&column(|one| one.rows[1].len() as i64)).unwrap();
            documents = documents.unwrap().with_keys(keys.cu_seqlens(), keys.rows());
        }
        let copies = (0..self.documents.len()).filter(|&at| self.documents[at].is_copy);
        let with_masks = |documents: Documents| {
            let documents = documents
                .with_parents(&column(|one| one.parent.map_or(-1, |parent| parent as i64)))?
                .with_noised_copies(&Vec::from_iter(copies))?
                .with_prefix_lm(&column(|one| one.open_prefix as i64))?
                .with_bidirectional(self.bidirectional.clone())?;
            self.ranges.clone().into_iter().try_fold(documents, Documents::with_ranges)
        };
        let mut config = Config::new(4, 2, 8);
        config.mask = self.mask;
        (documents.and_then(with_masks).unwrap(), config)
    }

    pub fn visible(&self) -> Pairs {
        let mut starts: Vec<usize> = Vec::new();
        let mut pairs = Pairs::new();
        for (index, document) in self.documents.iter().enumerate() {
            starts.push(document.parent.map_or(0, |parent| {
                let length = self.documents[parent].rows[1].len();
                starts[parent] + if document.is_copy { 0 } else { length }
            }));
            let [queries, own_keys] = &document.rows;
            let first = (starts[index] + own_keys.len()) as i128 - queries.len() as i128;
            for source in self.lineage(index) {
                let keys = self.documents[source].rows[1].clone().zip(starts[source] as i128..);
                for (query, at) in queries.clone().zip(first..) {
                    let sees = |&(key, position): &(usize, i128)| {
                        let causal = |size| if self.mask.causal { size } else { usize::MAX };
                        let size = causal(self.mask.block.unwrap_or(1)) as i128;
                        let order = position.div_euclid(size).cmp(&at.div_euclid(size));
                        let has_both =
                            |rows: &Range<_>| rows.contains(&query) && rows.contains(&key);
                        let is_in_order = if document.is_copy && source == index {
                            order.is_eq()
                        } else if document.is_copy && Some(source) == document.parent {
                            order.is_lt()
                        } else {
                            !self.mask.causal
                                || order.is_le()
                                || position < (starts[index] + document.open_prefix) as i128
                                || self.bidirectional.iter().any(has_both)
                        };
                        is_in_order && self.is_near(at, position) && self.is_in_ranges(query, key)
                    };
                    pairs.extend(keys.clone().filter(sees).map(|(key, _)| (query, key)));
                }
            }
        }
        pairs
    }

    fn is_near(&self, query: i128, key: i128) -> bool {
        let Mask { window_left, window_right, global_tokens, chunk, .. } = self.mask;
        let within =
            |limit: Option<usize>, distance| limit.is_none_or(|most| distance <= most as i128);
        let is_global = |position: i128| global_tokens > 0 && position < global_tokens as i128;
        let is_in_window = within(window_left, query - key) && within(window_right, key - query);
        let chunk_of = |position: i128| chunk.map(|size| position.div_euclid(size as i128));
        (is_in_window || is_global(query) || is_global(key)) && chunk_of(query) == chunk_of(key)
    }

    fn is_in_ranges(&self, query: usize, key: usize) -> bool {
        let has_pair = |MaskRange { queries, keys, kind }: &MaskRange| {
            let (i, j) = (query as i64 - queries.start as i64, key as i64 - keys.start as i64);
            let (m, n) = (queries.len() as i64, keys.len() as i64);
            let bounds = [true, j - i <= n - m, j >= i, j - i <= n - m && j >= i];
            queries.contains(&query) && keys.contains(&key) && bounds[*kind as usize]
        };
        self.ranges.as_ref().is_none_or(|ranges| ranges.iter().any(has_pair))
    }
}
