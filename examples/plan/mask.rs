//! The options that describe a mask, and its picture.

use std::ops::Range;

use anyhow::{Context, Result};
use clap::Args;
use ringattn::{Config, Documents, MaskRange, RangeKind, Schedule, Sharding, Strategy};

/// The most characters along each side of a picture.
const SIDE: usize = 48;

#[derive(Args)]
#[command(next_help_heading = "The mask")]
pub struct MaskOptions {
    /// Keys that a query sees up to its own, which is included.
    #[arg(long, value_name = "KEYS")]
    sliding_window: Option<usize>,
    /// Keys that a query sees on each side. It is then not causal.
    #[arg(long, value_name = "KEYS", conflicts_with_all = ["workloads", "sliding_window"])]
    symmetric_window: Option<usize>,
    /// Leading tokens that see, and are seen, in spite of a window.
    #[arg(long, value_name = "TOKENS", conflicts_with = "workloads")]
    global_tokens: Option<usize>,
    /// Causal from block to block, with blocks of this size.
    #[arg(long, value_name = "TOKENS", conflicts_with = "workloads")]
    block: Option<usize>,
    /// A query sees only its own chunk of this size.
    #[arg(long, value_name = "TOKENS", conflicts_with = "workloads")]
    chunk: Option<usize>,
    /// Follows each document with its noised copy, for block diffusion.
    #[arg(long, conflicts_with = "workloads")]
    noised: bool,
    /// Runs of rows that are bidirectional, such as 3..8,10..12.
    #[arg(long, value_name = "ROWS", value_delimiter = ',', value_parser = rows, conflicts_with = "workloads")]
    bidirectional: Vec<Range<usize>>,
    /// QUERIES:KEYS:KIND, such as 0..8:0..8:causal,8..12:0..4:full, in the place of the causal rule.
    /// The other kinds are inverse-causal and bi-causal.
    #[arg(long, value_delimiter = ',', value_parser = range, conflicts_with = "workloads")]
    ranges: Option<Vec<MaskRange>>,
}

fn rows(text: &str) -> Result<Range<usize>> {
    let (start, end) = text.split_once("..").context("rows are START..END")?;
    Ok(start.parse()?..end.parse()?)
}

fn range(text: &str) -> Result<MaskRange> {
    let [queries, keys, kind] = Vec::from_iter(text.split(':'))[..] else {
        anyhow::bail!("a range is QUERIES:KEYS:KIND");
    };
    let kind = match kind {
        "full" => RangeKind::Full,
        "causal" => RangeKind::Causal,
        "inverse-causal" => RangeKind::InverseCausal,
        "bi-causal" => RangeKind::BiCausal,
        _ => anyhow::bail!("the kinds are full, causal, inverse-causal and bi-causal"),
    };
    Ok(MaskRange::new(rows(queries)?, rows(keys)?, kind))
}

impl MaskOptions {
    pub fn documents(&self, lengths: &[usize]) -> Result<Documents> {
        let of_lengths =
            if self.noised { Documents::clean_and_noised } else { Documents::from_lengths };
        let documents = of_lengths(lengths)?.with_bidirectional(self.bidirectional.clone())?;
        Ok(self.ranges.clone().into_iter().try_fold(documents, Documents::with_ranges)?)
    }

    /// All the rules but `sliding_window`, which a workload can take too.
    pub fn config(&self, full: Config) -> Config {
        let is_causal = self.ranges.is_none() && self.symmetric_window.is_none();
        let config =
            if is_causal || self.block.is_some() { full.block_causal(self.block) } else { full };
        config
            .symmetric_window(self.symmetric_window)
            .global_tokens(self.global_tokens)
            .chunked(self.chunk)
    }

    pub fn with_window(&self, config: Config) -> Config {
        if self.sliding_window.is_some() {
            config.sliding_window(self.sliding_window)
        } else {
            config
        }
    }
}

/// Queries go down and keys across. In a long sequence a character stands for many pairs, and is
/// filled if any of them is visible.
pub fn picture(documents: &Documents, config: &Config) -> Result<String> {
    let tokens = documents.rows().div_ceil(SIDE).max(1);
    let side = documents.rows().div_ceil(tokens);
    // Each line of the picture gets a rank of its own, which needs just the keys that the line sees.
    let owners = Vec::from_iter((0..documents.rows()).map(|row| row / tokens));
    let sharding = Sharding::from_owners(documents, &owners, side.max(1))?;
    let schedule = Schedule::new(&sharding, &config.clone().strategy(Strategy::Ring))?;
    let line = |rank| {
        let mut cells = vec!["·"; side];
        for keys in schedule.needed_by(rank)? {
            cells[keys.start / tokens..keys.end.div_ceil(tokens)].fill("■");
        }
        Ok(cells.join(" ") + "\n")
    };
    (0..side).map(line).collect()
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::Arguments;

    #[test]
    fn the_manual_has_the_picture_that_each_of_its_commands_draws() -> Result<()> {
        let blocks = Vec::from_iter(
            include_str!("../../docs/masks.md").split("```text\n$ scripts/run ").skip(1),
        );
        assert!(!blocks.is_empty());
        for block in blocks {
            let (command, rest) = block.split_once('\n').context("no picture")?;
            let job = Arguments::try_parse_from(command.split(' '))?.jobs()?.remove(0);
            assert_eq!(
                rest.split("```").next(),
                Some(&*picture(&job.documents, &job.config)?),
                "{command}"
            );
        }
        Ok(())
    }
}
