//! The cost over the wire, as a picture.

use plotters::prelude::*;

use super::{Contestant, Race, Results, race::CONNECTION};

/// An SVG with a bar and its quartiles for each contestant, for IPv4: by packet on 1,000 flows, and
/// by connection.
pub fn svg(results: &Results) -> String {
    let mut text = String::new();
    {
        let canvas = SVGBackend::with_string(&mut text, (900, 260)).into_drawing_area();
        canvas.fill(&WHITE).expect("draw");
        let connection = results.races.iter().find(|race| race.measure == CONNECTION);
        let races = [&results.scale.races[1], connection.expect("a race")];
        for (area, race) in canvas.split_evenly((1, 2)).iter().zip(races) {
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
            ("sans-serif", 18),
        )
        .margin(12)
        .x_label_area_size(24)
        .y_label_area_size(70)
        .build_cartesian_2d(0.0..widest * 1.05, (0..entries.len() - 1).into_segmented())?;
    let name = |row: &SegmentValue<usize>| match row {
        SegmentValue::CenterOf(row) => entries[*row].contestant.name().to_owned(),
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
        let colour = if entry.contestant == Contestant::Outfall {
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
