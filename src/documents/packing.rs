//! Where documents lie among the rows of a tensor.

use std::cmp::Ordering;
use std::ops::Range;
use std::sync::Arc;

use super::wide;
use crate::limits::{self, MAX_DOCUMENTS, MAX_TOKENS};
use crate::rows::Rows;
use crate::{Error, Result};

/// The offsets of queries, or of keys. *Tokens* are the rows that are not padding, numbered from 0.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Packing {
    /// The offsets as they were given: each document's first row, and then the end of all.
    pub row_offsets: Arc<[u32]>,
    /// The first token of each document, and the end of the last.
    pub token_offsets: Arc<[u32]>,
    /// The rows that are tokens.
    pub real: Arc<Rows>,
    pub rows: usize,
}

impl Packing {
    pub fn new<I: Copy + TryInto<i128>>(list: &'static str, offsets: &[I]) -> Result<Self> {
        let Some(documents) = offsets.len().checked_sub(1) else {
            return Err(Error::invalid(list, "empty", "at least [0]"));
        };
        limits::check("documents", documents, MAX_DOCUMENTS)?;
        let mut rows = 0;
        for (index, offset) in offsets.iter().copied().map(wide).enumerate() {
            if index == 0 && offset != 0 {
                return Err(Error::entry(list, 0, offset, "0"));
            }
            if offset < rows as i128 {
                let expected = format!("at least {rows}, the entry before it");
                return Err(Error::entry(list, index, offset, expected));
            }
            rows = limits::check("tokens", offset, MAX_TOKENS)?;
        }
        let row_offsets: Arc<[u32]> = offsets.iter().map(|&offset| wide(offset) as u32).collect();
        Ok(Self {
            token_offsets: row_offsets.clone(),
            row_offsets,
            real: Arc::new((0..rows).into()),
            rows,
        })
    }

    /// Keeps only the first `used[i]` rows of document `i`. There is an entry for each document.
    pub fn set_used<I: Copy + TryInto<i128>>(
        &mut self,
        list: &'static str,
        used: &[I],
    ) -> Result<()> {
        let (mut offsets, mut real) = (vec![0], Rows::default());
        for (index, length) in used.iter().copied().map(wide).enumerate() {
            let (start, most) =
                (self.row_offsets[index], self.row_offsets[index + 1] - self.row_offsets[index]);
            if !(0..=most.into()).contains(&length) {
                let expected = format!("from 0 to {most}, the rows between the document's offsets");
                return Err(Error::entry(list, index, length, expected));
            }
            real.push(start..start + length as u32);
            offsets.push(real.len() as u32);
        }
        (self.token_offsets, self.real) = (offsets.into(), real.into());
        Ok(())
    }

    pub fn pad(&mut self, list: &'static str, rows: usize) -> Result<()> {
        limits::check("rows", rows, MAX_TOKENS)?;
        let index = self.row_offsets.partition_point(|&offset| offset as usize <= rows);
        if let Some(&offset) = self.row_offsets.get(index) {
            let expected = format!("at most {rows}, the number of rows");
            return Err(Error::entry(list, index, offset.into(), expected));
        }
        self.rows = rows;
        Ok(())
    }

    pub fn tokens_of(&self, document: usize) -> Range<u32> {
        self.token_offsets[document]..self.token_offsets[document + 1]
    }

    pub fn rows_of(&self, document: usize) -> Range<u32> {
        self.row_offsets[document]
            ..self.row_offsets[document] + self.tokens_of(document).len() as u32
    }

    /// The document that holds all of `rows`, or `None` if they are empty. An error names them as
    /// entry `index` of `list`.
    pub fn document_of(
        &self,
        list: &'static str,
        index: usize,
        rows: &Range<usize>,
    ) -> Result<Option<usize>> {
        let refuse = |expected: String| Err(Error::range(list, index, rows, expected));
        match rows.start.cmp(&rows.end) {
            Ordering::Greater => {
                return refuse("a range that does not end before it starts".into());
            }
            Ordering::Equal => return Ok(None),
            Ordering::Less => {}
        }
        let document =
            self.row_offsets.partition_point(|&offset| offset as usize <= rows.start) - 1;
        if document + 1 == self.row_offsets.len() {
            return refuse(format!(
                "inside a document, and those end at {}",
                self.row_offsets[document]
            ));
        }
        let own = self.rows_of(document);
        if rows.end > own.end as usize {
            return refuse(format!(
                "inside one document, and document {document} has rows {own:?}"
            ));
        }
        Ok(Some(document))
    }
}
