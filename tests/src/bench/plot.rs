//! The cost over the wire, as a picture.

use plotters::prelude::*;

use super::{
    Contestant, Race, Summary,
    mixed::{ALL_FLOWS, BUSY_FLOWS, CROWDED, REUSED},
};

/// An SVG with a bar and its spread for each contestant on mixed traffic, in the first family:
/// packets above, and connections below.
pub fn svg(summary: &Summary) -> String {
    let mut text = String::new();
    {
        let canvas = SVGBackend::with_string(&mut text, (1000, 460)).into_drawing_area();
        canvas.fill(&WHITE).expect("draw");
        let races = [BUSY_FLOWS, ALL_FLOWS, REUSED, CROWDED]
            .into_iter()
            .filter_map(|measure| summary.mixed.iter().find(|race| race.measure == measure));
        for (area, race) in canvas.split_evenly((2, 2)).iter().zip(races) {
            panel(area, race).expect("draw");
        }
    }
    text
}

fn panel<'a>(
    area: &DrawingArea<SVGBackend<'a>, plotters::coord::Shift>,
    race: &Race,
) -> Result<(), DrawingAreaErrorKind<std::io::Error>> {
    let entries: Vec<_> = race
        .entries
        .iter()
        .filter(|entry| entry.contestant != Contestant::Wire)
        .collect();
    let widest = entries
        .iter()
        .map(|entry| entry.over_wire.high / 1e3)
        .fold(0.0, f64::max);
    let mut chart = ChartBuilder::on(area)
        .caption(
            format!("{}: µs over the wire", race.measure),
            ("sans-serif", 17),
        )
        .margin(12)
        .x_label_area_size(24)
        .y_label_area_size(115)
        .build_cartesian_2d(0.0..widest * 1.05, (0..entries.len() - 1).into_segmented())?;
    let name = |row: &SegmentValue<usize>| match row {
        SegmentValue::CenterOf(row) => entries[*row].contestant.name(),
        _ => String::new(),
    };
    chart
        .configure_mesh()
        .disable_mesh()
        .label_style(("sans-serif", 15))
        .x_labels(6)
        .y_label_formatter(&name)
        .draw()?;
    for (row, entry) in entries.iter().enumerate() {
        let colour = if !entry.contestant.is_netfilter() {
            RGBColor(0, 114, 178)
        } else {
            RGBColor(170, 170, 170)
        };
        let cost = entry.over_wire;
        let mut bar = Rectangle::new(
            [
                (0.0, SegmentValue::Exact(row)),
                (cost.median / 1e3, SegmentValue::Exact(row + 1)),
            ],
            colour.filled(),
        );
        bar.set_margin(6, 6, 0, 0);
        chart.draw_series([bar])?;
        chart.draw_series([PathElement::new(
            [cost.low, cost.high].map(|ns| (ns / 1e3, SegmentValue::CenterOf(row))),
            BLACK,
        )])?;
    }
    Ok(())
}
