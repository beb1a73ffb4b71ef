//! The query tiles of each sample, and their place in the sums.
//!
//! Tiles are numbered through all samples. Only a sample whose out or dQ passes from one block of
//! keys or one item to another gets sums, so a batch of short documents needs none.

use std::ops::Range;

use super::run_at;
use super::shape::Shape;
use crate::device::cuda::params::{Packing, SumsPlace, TILE_ROWS, UNIT_ROWS};
use crate::device::kernels::Problem;
use crate::intervals::overlap;
use crate::limits::MAX_RANKS;
use crate::rows::Rows;

const _: () = assert!(MAX_RANKS < u16::MAX as usize, "`SumsPlace` counts blocks in 16 bits");

const TILE_UNITS: u32 = TILE_ROWS / UNIT_ROWS;

pub(super) struct Samples<'a> {
    pub runs: &'a [Range<u32>],
    packing: Packing,
    /// One for each run, and then the number of tiles.
    first_tiles: Vec<u32>,
    sums: Vec<SumsPlace>,
    units: u32,
}

impl<'a> Samples<'a> {
    pub fn new(problem: &'a Problem, shape: &Shape) -> Self {
        let (runs, packing) = (&problem.samples[..], shape.packing);
        let mut first_tiles = Vec::with_capacity(runs.len() + 1);
        first_tiles.push(0);
        for (index, run) in runs.iter().enumerate() {
            first_tiles
                .push(first_tiles[index] + (run.len() as u32).div_ceil(packing.tokens as u32));
        }
        let mut sums = vec![SumsPlace::default(); runs.len()];
        for (index, block) in problem.blocks.iter().enumerate().skip(1) {
            let met =
                Rows::from_iter(block.visibility.by_query.iter().map(|span| span.rows.clone()));
            for rows in met.runs() {
                for sample in run_at(runs, rows.start)..=run_at(runs, rows.end - 1) {
                    sums[sample].last_key_block = index as u16;
                    if overlap(rows, &runs[sample]) == runs[sample] {
                        sums[sample].last_whole_block = index as u16;
                    }
                }
            }
        }
        Self { runs, packing, first_tiles, sums, units: 0 }
    }

    /// Gives sums to the samples that later blocks meet, and to those listed in `shared`.
    pub fn place_sums(&mut self, shared: impl Iterator<Item = usize>) {
        let mut needs_sums = Vec::from_iter(self.sums.iter().map(|sums| sums.last_key_block > 0));
        shared.for_each(|sample| needs_sums[sample] = true);
        let (heads, tokens) = (self.packing.heads as u32, self.packing.tokens as u32);
        for (sample, run) in self.runs.iter().enumerate().filter(|&(sample, _)| needs_sums[sample])
        {
            self.sums[sample].unit = self.units as i32;
            let length = run.len() as u32;
            self.units +=
                length / tokens * TILE_UNITS + (length % tokens * heads).div_ceil(UNIT_ROWS);
        }
    }

    pub fn tiles(&self) -> u32 {
        self.first_tiles[self.runs.len()]
    }

    pub fn units(&self) -> u32 {
        self.units
    }

    /// The tiles that hold these tokens of `sample`.
    pub fn tiles_of(&self, sample: usize, tokens: &Range<u32>) -> Range<u32> {
        let (start, width) = (self.runs[sample].start, self.packing.tokens as u32);
        let first = self.first_tiles[sample];
        first + (tokens.start - start) / width..first + (tokens.end - start).div_ceil(width)
    }

    /// The reverse.
    pub fn tokens_of(&self, sample: usize, tiles: &Range<u32>) -> Range<u32> {
        let run = &self.runs[sample];
        let token =
            |tile| run.start + (tile - self.first_tiles[sample]) * self.packing.tokens as u32;
        token(tiles.start)..token(tiles.end).min(run.end)
    }

    /// Of the tile that begins at `token`.
    pub fn sums_at(&self, sample: usize, token: u32) -> SumsPlace {
        let (sums, tiles) =
            (self.sums[sample], (token - self.runs[sample].start) / self.packing.tokens as u32);
        SumsPlace { unit: sums.unit + (tiles * TILE_UNITS) as i32, ..sums }
    }

    pub fn is_met_by_later_blocks(&self, sample: usize) -> bool {
        self.sums[sample].last_key_block > 0
    }
}
