//! Draws who owns and who needs which tokens: one chart for each workload and sharding.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use plotters::prelude::*;
use ringattn::Strategy;

use crate::Job;

const CHART: (u32, u32) = (480, 280);
const LEGEND_HEIGHT: u32 = 30;
const OWNED: RGBColor = RGBColor(31, 78, 121);
const NEEDED: RGBColor = RGBColor(244, 177, 131);

pub fn draw(path: &Path, jobs: &[Job]) -> Result<()> {
    let size = (3 * CHART.0, jobs.len() as u32 * CHART.1 + LEGEND_HEIGHT);
    let page = SVGBackend::new(path, size).into_drawing_area();
    page.fill(&WHITE)?;
    let (legend, charts) = page.split_vertically(LEGEND_HEIGHT);
    for (x, colour, meaning) in [
        (50, OWNED, "owned"),
        (150, NEEDED, "needed from another rank"),
        (380, BLACK, "document end"),
    ] {
        let width = if colour == BLACK { 1 } else { 14 };
        legend.draw(&Rectangle::new([(x + 14 - width, 10), (x + 14, 24)], colour.filled()))?;
        legend.draw(&Text::new(meaning, (x + 20, 11), ("sans-serif", 16)))?;
    }
    for (job, areas) in jobs.iter().zip(charts.split_evenly((jobs.len(), 3)).chunks(3)) {
        for ((name, sharding), area) in job.shardings()?.iter().zip(areas) {
            let (schedule, ranks) = (job.schedule(sharding, Strategy::Ring)?, job.ranks as f64);
            let mut chart = ChartBuilder::on(area)
                .caption(format!("{}, {name}", job.name), ("sans-serif", 18))
                .margin(10)
                .x_label_area_size(35)
                .y_label_area_size(40)
                .build_cartesian_2d(0..job.documents.tokens().max(1), -0.5..ranks - 0.5)?;
            let mut axes = chart.configure_mesh();
            axes.disable_mesh().x_labels(5).y_labels(job.ranks.min(8));
            axes.x_desc("token")
                .y_desc("rank")
                .y_label_formatter(&|rank| format!("{rank:.0}"))
                .draw()?;
            for rank in 0..job.ranks {
                for (runs, colour) in
                    [(schedule.needed_by(rank)?, NEEDED), (sharding.tokens_of(rank)?, OWNED)]
                {
                    let corners = |run: Range<usize>| {
                        [(run.start, rank as f64 - 0.4), (run.end, rank as f64 + 0.4)]
                    };
                    chart.draw_series(
                        runs.into_iter().map(|run| Rectangle::new(corners(run), colour.filled())),
                    )?;
                }
            }
            let ends = job.documents.cu_seqlens().iter().map(|&end| end as usize);
            chart.draw_series(
                ends.map(|end| PathElement::new([(end, -0.5), (end, ranks - 0.5)], BLACK.mix(0.2))),
            )?;
        }
    }
    page.present().with_context(|| format!("writing {}", path.display()))
}
