//! Charts as SVG.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

/// Told apart also by readers who confuse red and green.
const COLOURS: [RGBColor; 4] = [
    RGBColor(150, 150, 150),
    RGBColor(230, 159, 0),
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
];
const FONT: (&str, u32) = ("sans-serif", 17);

/// Each series has a name and one bar in each group.
pub struct Bars<'a> {
    pub title: &'a str,
    pub unit: &'a str,
    pub groups: &'a [&'a str],
    pub series: Vec<(&'a str, Vec<f64>)>,
}

impl Bars<'_> {
    pub fn save(&self, path: &Path) -> Result<()> {
        let canvas = SVGBackend::new(path, (760, 380)).into_drawing_area();
        canvas.fill(&WHITE)?;
        let values = self.series.iter().flat_map(|(_, values)| values);
        let top = values.copied().fold(0.0, f64::max) * 1.45;
        let mut chart = ChartBuilder::on(&canvas)
            .caption(self.title, ("sans-serif", 22))
            .margin(12)
            .x_label_area_size(28)
            .y_label_area_size(62)
            .build_cartesian_2d(0.0..self.groups.len() as f64, 0.0..top)?;
        let mut mesh = chart.configure_mesh();
        mesh.disable_mesh()
            .x_labels(0)
            .y_labels(6)
            .label_style(FONT);
        mesh.y_desc(self.unit).draw()?;
        let centred = |side| TextStyle::from(FONT).pos(Pos::new(HPos::Center, side));
        for (index, group) in self.groups.iter().enumerate() {
            let (x, y) = chart.backend_coord(&(index as f64 + 0.5, 0.0));
            canvas.draw_text(group, &centred(VPos::Top), (x, y + 8))?;
        }
        let width = 0.8 / self.series.len() as f64;
        for (index, ((name, values), colour)) in self.series.iter().zip(COLOURS).enumerate() {
            let bars = || {
                let left = |group| f64::from(group) + 0.1 + index as f64 * width;
                (0..).map(left).zip(values.iter().copied())
            };
            let bar = |(left, value)| {
                Rectangle::new([(left, 0.0), (left + width * 0.92, value)], colour.filled())
            };
            chart
                .draw_series(bars().map(bar))?
                .label(*name)
                .legend(move |(x, y)| {
                    Rectangle::new([(x, y - 6), (x + 12, y + 6)], colour.filled())
                });
            chart.draw_series(bars().map(|(left, value)| {
                let digits = if value < 10.0 { 2 } else { 0 };
                let at = (left + width * 0.46, value + top / 100.0);
                Text::new(format!("{value:.digits$}"), at, centred(VPos::Bottom))
            }))?;
        }
        let mut legend = chart.configure_series_labels();
        legend
            .position(SeriesLabelPosition::UpperLeft)
            .label_font(FONT)
            .draw()?;
        Ok(canvas.present()?)
    }
}

/// A line's name, and its height at each of the `xs`.
pub type Line<'a> = (&'a str, Vec<f64>);

/// Small line charts with the same axes, two in a row.
pub struct Curves<'a> {
    pub x_unit: &'a str,
    pub y_unit: &'a str,
    pub xs: &'a [f64],
    pub panels: Vec<(String, Vec<Line<'a>>)>,
}

impl Curves<'_> {
    pub fn save(&self, path: &Path) -> Result<()> {
        let canvas = SVGBackend::new(path, (900, 680)).into_drawing_area();
        canvas.fill(&WHITE)?;
        let right = self.xs.iter().copied().fold(0.0, f64::max) * 1.05;
        let lines = self.panels.iter().flat_map(|(_, lines)| lines);
        let top = lines.flat_map(|(_, ys)| ys).copied().fold(0.0, f64::max) * 1.05;
        for (area, (title, lines)) in canvas.split_evenly((2, 2)).iter().zip(&self.panels) {
            let mut chart = ChartBuilder::on(area)
                .caption(title, ("sans-serif", 22))
                .margin(12)
                .x_label_area_size(46)
                .y_label_area_size(58)
                .build_cartesian_2d(0.0..right, 0.0..top)?;
            let whole = |value: &f64| format!("{value:.0}");
            let mut mesh = chart.configure_mesh();
            mesh.disable_mesh()
                .x_labels(7)
                .y_labels(7)
                .label_style(FONT);
            mesh.x_label_formatter(&whole).y_label_formatter(&whole);
            mesh.x_desc(self.x_unit).y_desc(self.y_unit).draw()?;
            for ((name, ys), colour) in lines.iter().zip(COLOURS.into_iter().rev()) {
                let points: Vec<_> = self.xs.iter().copied().zip(ys.iter().copied()).collect();
                let style = colour.stroke_width(2);
                chart.draw_series(points.iter().map(|&at| Circle::new(at, 3, colour.filled())))?;
                chart
                    .draw_series([PathElement::new(points, style)])?
                    .label(*name)
                    .legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], style));
            }
            let mut legend = chart.configure_series_labels();
            legend
                .position(SeriesLabelPosition::LowerRight)
                .label_font(FONT)
                .draw()?;
        }
        Ok(canvas.present()?)
    }
}
