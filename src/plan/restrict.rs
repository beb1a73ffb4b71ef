//! From bands over all tokens to spans over the rows that one launch holds.
//!
//! Tensors keep their tokens in ascending order, so an interval of tokens is an interval of any
//! tensor's rows. That is why every sharding and every stage can use the same kernels.

use std::ops::Range;

use super::holding::Placed;
use super::span::{Edge, Span, Visibility};
use crate::mask::Band;
use crate::rows::Rows;

/// The queries or the keys of a launch.
#[derive(Clone, Copy)]
pub(super) struct Axis<'a> {
    pub placed: Placed<'a>,
    /// The runs of rows of each sample or document. No band crosses the end of one, and no span
    /// may.
    pub runs: &'a [Range<u32>],
}

impl Axis<'_> {
    /// The rows of padding before the `local`th token.
    fn padding_before(&self, local: u32) -> u32 {
        self.placed.rows.nth(local) - local
    }

    fn has_in_one_run(&self, first: u32, later: u32) -> bool {
        later < self.runs[self.runs.partition_point(|run| run.end <= first)].end
    }
}

/// The pairs of `bands` among these queries and keys.
pub(super) fn visibility(bands: &[&Band], queries: Axis<'_>, keys: Axis<'_>) -> Visibility {
    let (mut by_query, mut by_key) =
        (Vec::with_capacity(keys.runs.len()), Vec::with_capacity(keys.runs.len()));
    for band in bands {
        if keys.placed.tokens.within(band.columns.clone()).next().is_some() {
            push_spans(&mut by_query, band, queries, keys);
            push_spans(&mut by_key, &band.transposed(), keys, queries);
        }
    }
    for spans in [&mut by_query, &mut by_key] {
        spans.sort_unstable_by_key(|span| (span.rows.start, span.start.column));
    }
    Visibility { by_query, by_key }
}

/// Appends the spans of one band. The loop goes run by run only while an edge moves, which is for
/// no more rows than the band has columns. So a short completion costs little, however finely its
/// prompt is striped.
fn push_spans(spans: &mut Vec<Span>, band: &Band, rows: Axis<'_>, columns: Axis<'_>) {
    let mut next = band.rows.start;
    while next < band.rows.end
        && let Some((run, local)) = rows.placed.tokens.within(next..band.rows.end).next()
    {
        let copy = band.copy_at(run.start);
        let ([start, end], steady_for) = edges(&copy, run.start, columns.placed.tokens);
        next = run.start + (copy.rows.end - run.start - 1).min(steady_for) + 1;
        if start.moves || end.moves {
            next = next.min(run.end);
        }
        let local_end = match next <= run.end {
            true => local + (next - run.start),
            false => rows.placed.tokens.count_below(next).value,
        };
        if let Some(span) = without_empty_rows(Span { rows: local..local_end, start, end }) {
            append(spans, past_padding(span, rows, columns), rows, columns);
        }
    }
}

/// The local interval of `row`, and for how many more rows both its ends go on in the same way.
fn edges(band: &Band, row: u32, columns: &Rows) -> ([Edge; 2], u32) {
    let unclipped = band.unclipped(row);
    let reach = band.reach(row..row + 1);
    let held_back = (band.columns.start as i32 - unclipped.start).max(0) as u32;
    let room = (band.columns.end as i32 - unclipped.end).max(0) as u32;
    let start =
        if held_back > 0 { (reach.start, false, held_back) } else { (reach.start, true, u32::MAX) };
    let end = if room > 0 { (reach.end, true, room) } else { (reach.end, false, u32::MAX) };
    let mut steady_for = u32::MAX;
    let mut edge = |(column, moves, until_corner)| {
        let count = columns.count_below(column);
        steady_for =
            steady_for.min(until_corner).min(if moves { count.steady_for } else { u32::MAX });
        Edge { column: count.value, moves: moves && count.grows }
    };
    let edges = [edge(start), edge(end)];
    (edges, steady_for)
}

/// Widths change by at most one a row, so only the first or the last row can be empty, or all.
fn without_empty_rows(mut span: Span) -> Option<Span> {
    if span.interval(span.rows.start).is_empty() {
        span.rows.start += 1;
        span.start.column = span.start.after(1);
        span.end.column = span.end.after(1);
    }
    if !span.rows.is_empty() && span.interval(span.rows.end - 1).is_empty() {
        span.rows.end -= 1;
    }
    (!span.rows.is_empty() && span.start.column < span.end.column).then_some(span)
}

/// Padding lies between documents, so it moves a span as a whole.
fn past_padding(span: Span, rows: Axis<'_>, columns: Axis<'_>) -> Span {
    let down = rows.padding_before(span.rows.start);
    let right = columns.padding_before(span.start.column);
    let moved =
        |edge: Edge| Edge { column: edge.column + right, moves: edge.moves && span.rows.len() > 1 };
    Span {
        rows: span.rows.start + down..span.rows.end + down,
        start: moved(span.start),
        end: moved(span.end),
    }
}

/// Joins `span` to the last one where it can. That keeps finely striped shardings short, and gives a
/// prompt one span for all its adjacent completions.
fn append(spans: &mut Vec<Span>, span: Span, rows: Axis<'_>, columns: Axis<'_>) {
    if let Some(last) = spans.last_mut()
        && let Some(joined) = below(last, &span).or_else(|| beside(last, &span))
        && rows.has_in_one_run(last.rows.start, span.rows.start)
        && columns.has_in_one_run(last.start.column, span.start.column)
    {
        *last = joined;
    } else {
        spans.push(span);
    }
}

/// Both spans as one, if the second's rows go on from the first's.
fn below(first: &Span, second: &Span) -> Option<Span> {
    if first.rows.end != second.rows.start {
        return None;
    }
    let (rows, more) = (first.rows.len() as u32, second.rows.len());
    // A span of one row fits either slope.
    let joined = |old: Edge, new: Edge| {
        let step = new.column.checked_sub(old.after(rows - 1)).filter(|&step| step <= 1)?;
        let moves = step == 1;
        let fits = (rows == 1 || old.moves == moves) && (more == 1 || new.moves == moves);
        fits.then_some(Edge { moves, ..old })
    };
    let (start, end) = (joined(first.start, second.start)?, joined(first.end, second.end)?);
    Some(Span { rows: first.rows.start..second.rows.end, start, end })
}

/// Both spans as one, if the second's columns go on from the first's.
fn beside(first: &Span, second: &Span) -> Option<Span> {
    (first.rows == second.rows && first.end == second.start)
        .then(|| Span { end: second.end, ..first.clone() })
}
