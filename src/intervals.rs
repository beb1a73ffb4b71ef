//! Arithmetic on half-open ranges.

use std::ops::Range;

/// What two ranges have in common. It is empty, and may be reversed, if that is nothing.
#[inline]
pub(crate) fn overlap<T: Copy + Ord>(a: &Range<T>, b: &Range<T>) -> Range<T> {
    a.start.max(b.start)..a.end.min(b.end)
}

#[inline]
pub(crate) fn widen(range: &Range<u32>) -> Range<usize> {
    range.start as usize..range.end as usize
}

/// The `index`th of `among` consecutive shares of `0..total`, whose lengths differ by at most one.
pub(crate) fn even_share(total: usize, index: usize, among: usize) -> Range<usize> {
    let start = |index: usize| (total as u128 * index as u128 / among as u128) as usize;
    start(index)..start(index + 1)
}
