//! The list of a kernel that owns keys: the fused backward pass, or the split one's dK and dV.

use std::ops::Range;

use bytemuck::Zeroable;

use super::convoys::{Convoys, Piece, steps_of};
use super::joins::joined;
use super::samples::Samples;
use super::segments::{Cuts, Draft, Segment};
use super::shape::Shape;
use super::turns::{self, Visit};
use super::{List, Meetings, Tables, are_short};
use crate::Result;
use crate::device::cuda::params::{self, KeyItem, Section, Span};
use crate::device::kernels::KeyBlock;
use crate::limits;
use crate::rows::Rows;

pub(super) struct KeyList {
    /// In the order of claims, as their visits are.
    pieces: Vec<Piece>,
    visits: Vec<Visit>,
    segments: Vec<Segment>,
    spans: Vec<Span>,
    sections: [Section; 2],
    /// Known if the pass is fused.
    tiles_met: Option<u32>,
    is_of_short_items: bool,
    pub cut_items: usize,
    pub unseen: Rows,
}

impl KeyList {
    pub fn new(
        block: &KeyBlock,
        samples: &Samples,
        shape: &Shape,
        meetings: &mut Meetings,
    ) -> Result<Self> {
        let cuts = Cuts {
            row_runs: &block.documents,
            column_runs: samples.runs,
            rows: shape.tiling.keys,
            gap: shape.packing.tokens as u32,
            rows_are_keys: true,
        };
        let Draft { mut items, segments, spans } = {
            let spans = joined(&block.visibility.by_key, &cuts);
            meetings.add(block, &spans, cuts.rows)?;
            Draft::new(&spans, &cuts)
        };
        let unseen =
            items.extract_if(.., |item| item.segments.is_empty()).map(|item| item.rows).collect();
        let visits = segments.iter().enumerate().map(|(index, segment)| {
            Visit::new(index, segment.run, samples.tiles_of(segment.run, &segment.columns))
        });
        let convoys = Convoys::new(&items, visits.collect(), shape);
        let (mut pieces, sections) = convoys.order(shape);
        let claims = pieces.len() as u64 * u64::from(shape.kv_heads);
        limits::check(
            "pieces of a GPU's backward pass, times KV heads,",
            claims,
            i32::MAX as usize,
        )?;
        let Convoys { visits, cut_items, .. } = convoys;

        let mut in_order = Vec::with_capacity(visits.len());
        for piece in &mut pieces {
            let own = &visits[piece.visits.clone()];
            piece.visits = in_order.len()..in_order.len() + own.len();
            in_order.extend_from_slice(own);
        }
        let steps = |piece: &Piece| steps_of(&in_order[piece.visits.clone()]);
        let parts = shape.packing.parts as u64;
        let is_of_short_items = are_short(pieces.iter().map(|piece| steps(piece) * parts));
        let is_fused = shape.fuses(&block.visibility);
        let tiles_met = is_fused.then(|| {
            turns::assign(
                &mut in_order,
                samples.tiles(),
                pieces.iter_mut().map(|piece| &mut piece.visits),
            )
        });
        Ok(Self {
            pieces,
            visits: in_order,
            segments,
            spans,
            sections,
            tiles_met,
            is_of_short_items,
            cut_items,
            unseen,
        })
    }

    pub fn is_fused(&self) -> bool {
        self.tiles_met.is_some()
    }

    pub fn tiles_met(&self) -> Option<u32> {
        self.tiles_met
    }

    /// The samples in which some tile has several contributors, each perhaps many times.
    pub fn shared_samples(&self) -> impl Iterator<Item = usize> {
        self.visits.iter().filter(|visit| visit.after != 0).map(|visit| visit.sample)
    }

    /// The queries whose keys all lie in one step of a fused pass over block 0.
    pub fn lone_queries(&self, samples: &Samples) -> impl Iterator<Item = Range<u32>> {
        self.visits.iter().filter_map(|visit| {
            let sample = visit.sample;
            let is_alone =
                visit.after == 0 && visit.ticket == 0 && !samples.is_met_by_later_blocks(sample);
            (self.is_fused() && is_alone).then(|| samples.tokens_of(sample, &visit.tiles))
        })
    }

    pub fn encode(self, samples: &Samples, tables: &mut Tables) -> List {
        // Pieces add up in the order of their claims.
        let mut claimed = vec![0; self.cut_items];
        let items = self.pieces.iter().map(|Piece { rows, visits, pieces, sum }| KeyItem {
            first_row: rows.start as i32,
            end_row: rows.end as i32,
            first_segment: visits.start as i32,
            end_segment: visits.end as i32,
            tiles: steps_of(&self.visits[visits.clone()]) as i32,
            piece: if *pieces == 1 {
                0
            } else {
                claimed[*sum as usize] += 1;
                claimed[*sum as usize] - 1
            },
            pieces: *pieces as i32,
            sum: *sum as i32,
        });
        let visits = self.visits.iter().map(|visit| {
            let segment = &self.segments[visit.segment];
            let tokens = samples.tokens_of(segment.run, &visit.tiles);
            params::Visit {
                sums: samples.sums_at(segment.run, tokens.start),
                segment: segment.encode(tokens),
                after: visit.after,
                ticket: visit.ticket,
                ..Zeroable::zeroed()
            }
        });
        List {
            items: tables.append(items),
            segments: tables.append(visits),
            spans: tables.append(self.spans),
            sections: self.sections,
            is_of_short_items: self.is_of_short_items,
        }
    }
}
