//! Which keys a query sees, decided pair by pair.

use crate::{Documents, Mask, MaskRange, RangeKind};

#[derive(Clone, Copy)]
pub(super) struct Token {
    pub row: usize,
    /// How many rows before it are not padding.
    pub index: u32,
    /// Counts from the first key of the document's oldest ancestor.
    pub position: i64,
    document: usize,
}

/// One document with its ancestors, under one mask.
#[derive(Clone)]
pub(super) struct Text<'a> {
    documents: &'a Documents,
    mask: &'a Mask,
    document: usize,
    /// The positions of the document's own keys.
    own_start: i64,
    own_end: i64,
    ranges: Option<Vec<&'a MaskRange>>,
}

impl<'a> Text<'a> {
    pub fn new(documents: &'a Documents, mask: &'a Mask, document: usize) -> Self {
        let own_start = first_position(documents, document);
        let own_end = own_start + documents.keys(document).len() as i64;
        let ranges = documents.ranges().map(|all| all.of(document).map(|(one, _)| one).collect());
        Self { documents, mask, document, own_start, own_end, ranges }
    }

    /// A copy that answers faster for these rows, since it keeps only the ranges that have them.
    pub fn for_queries(&self, rows: &[usize]) -> Self {
        let mut text = self.clone();
        if let Some(ranges) = &mut text.ranges {
            ranges.retain(|range| rows.iter().any(|row| range.queries.contains(row)));
        }
        text
    }

    /// The keys of the document and of its ancestors, oldest first.
    pub fn keys(&self) -> Vec<Token> {
        let documents = self.documents;
        let of_document = |document| {
            let keys = documents.key_rows_of(document).zip(documents.keys(document));
            keys.zip(first_position(documents, document)..).map(move |((row, index), position)| {
                Token { row: row as usize, index, position, document }
            })
        };
        let lineage = Vec::from_iter(documents.lineage(self.document));
        lineage.into_iter().rev().flat_map(of_document).collect()
    }

    /// The last query stands at the last key's position.
    pub fn query(&self, row: usize) -> Token {
        let left = self.documents.query_rows_of(self.document).end - row as u32;
        let index = self.documents.queries(self.document).end - left;
        Token { row, index, position: self.own_end - i64::from(left), document: self.document }
    }

    pub fn sees(&self, query: Token, key: Token) -> bool {
        let in_range = |range: &&MaskRange| gives(range, query.row, key.row);
        self.is_in_order(query, key)
            && self.is_in_window(query.position, key.position)
            && self.mask.chunk.is_none_or(|size| run_of(query, size) == run_of(key, size))
            && self.ranges.as_ref().is_none_or(|ranges| ranges.iter().any(in_range))
    }

    /// The causal rule, with its exceptions.
    fn is_in_order(&self, query: Token, key: Token) -> bool {
        let (documents, size) = (self.documents, self.mask.block.unwrap_or(1));
        let block = |token| if self.mask.causal { run_of(token, size) } else { 0 };
        match documents.original(self.document) {
            Some(_) if key.document == self.document => return block(key) == block(query),
            Some(original) if key.document == original => return block(key) < block(query),
            _ => {}
        }
        let has_both = |rows: &std::ops::Range<u32>| {
            rows.contains(&(query.row as u32)) && rows.contains(&(key.row as u32))
        };
        block(key) <= block(query)
            || key.position < self.own_start + i64::from(documents.prefix_lm_length(self.document))
            || documents.bidirectional_rows(self.document).iter().any(has_both)
    }

    fn is_in_window(&self, query: i64, key: i64) -> bool {
        let Mask { window_left, window_right, global_tokens, .. } = *self.mask;
        let within = |distance: i64, window: usize| i128::from(distance) <= window as i128;
        let is_global = global_tokens > 0 && i128::from(query.min(key)) < global_tokens as i128;
        is_global
            || window_left.is_none_or(|window| within(query - key, window))
                && window_right.is_none_or(|window| within(key - query, window))
    }
}

/// A noised copy stands where its original does.
fn first_position(documents: &Documents, document: usize) -> i64 {
    let before = documents.lineage(documents.original(document).unwrap_or(document)).skip(1);
    before.map(|ancestor| documents.keys(ancestor).len() as i64).sum()
}

/// Which run of `size` positions the token is in.
fn run_of(token: Token, size: usize) -> i64 {
    token.position.div_euclid(size.try_into().unwrap_or(i64::MAX))
}

fn gives(MaskRange { queries, keys, kind }: &MaskRange, query: usize, key: usize) -> bool {
    if !queries.contains(&query) || !keys.contains(&key) {
        return false;
    }
    let (i, j) = (query - queries.start, key - keys.start);
    let (is_causal, is_inverse) = (j + queries.len() <= i + keys.len(), j >= i);
    match kind {
        RangeKind::Full => true,
        RangeKind::Causal => is_causal,
        RangeKind::InverseCausal => is_inverse,
        RangeKind::BiCausal => is_causal && is_inverse,
    }
}
