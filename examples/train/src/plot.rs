//! The loss plot.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

pub fn draw(path: &Path, losses: &[f64]) -> Result<()> {
    path.parent().map(std::fs::create_dir_all).transpose()?;
    let lowest = losses.iter().copied().fold(f64::INFINITY, f64::min);
    let highest = losses.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let margin = 0.05 * (highest - lowest).max(0.01);

    let canvas = SVGBackend::new(path, (720, 420)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&canvas)
        .margin(20)
        .x_label_area_size(45)
        .y_label_area_size(65)
        .build_cartesian_2d(0..losses.len() + 1, lowest - margin..highest + margin)?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .label_style(("sans-serif", 16))
        .x_desc("step")
        .y_desc("loss")
        .draw()?;
    let points = (1..).zip(losses.iter().copied());
    chart.draw_series(LineSeries::new(points, BLUE.filled().stroke_width(2)).point_size(2))?;
    Ok(canvas.present()?)
}
