//! The cost of a packet, as a bar chart.

use super::report::PathCost;

const ROW: usize = 30;
const LABELS: f64 = 330.0;
const LONGEST_BAR: f64 = 380.0;

/// Draws the chart as SVG. The costliest path may cost ten times the next, which would make the
/// other bars unreadable, so its bar is cut short.
pub fn draw(paths: &[PathCost]) -> String {
    let mut costs: Vec<f64> = paths.iter().map(|path| path.both.median()).collect();
    costs.sort_by(f64::total_cmp);
    let full = 1.25 * costs.iter().rev().nth(1).copied().unwrap_or(1.0);
    let rows = paths.iter().enumerate().map(|(row, path)| {
        let (cost, top) = (path.both.median(), 44 + row * ROW);
        let (length, cut) = (LONGEST_BAR * (cost / full).min(1.0), if cost > full { " (bar cut)" } else { "" });
        let colour = if path.name.starts_with("wgnode") { "#1f6feb" } else { "#8c959f" };
        format!(
            "<text x='{}' y='{}' text-anchor='end'>{}</text><rect x='{LABELS}' y='{top}' width='{length:.0}' height='20' fill='{colour}'/>\
             <text x='{:.0}' y='{1}'>{cost:.0}{cut}</text>\n",
            LABELS - 10.0,
            top + 15,
            path.name,
            LABELS + length + 6.0,
        )
    });
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='840' height='{}' font-family='sans-serif' font-size='14'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='10' y='24' font-weight='bold'>CPU time for a 64-byte packet and its reply, in ns, without encryption (less is better)</text>\n\
         {}</svg>\n",
        50 + paths.len() * ROW,
        rows.collect::<String>()
    )
}
