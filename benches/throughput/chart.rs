//! The rates as an SVG bar chart.

const SERIES: [(&str, &str); 3] = [
    ("company-worker", "#1f6feb"),
    ("pika and pymongo", "#d4a72c"),
    ("insert, then update", "#8c959f"),
];
const LEFT: f64 = 190.0;
const LONGEST_BAR: f64 = 500.0;

fn bar(x: f64, y: usize, width: f64, colour: &str, label: &str) -> String {
    let (label_x, label_y) = (x + width + 5.0, y + 12);
    format!(
        "<rect x='{x}' y='{y}' width='{width:.0}' height='14' fill='{colour}'/>\
         <text x='{label_x:.0}' y='{label_y}'>{label}</text>\n"
    )
}

pub fn draw(rows: &[(&str, [f64; 3])]) -> String {
    let top_rate = rows
        .iter()
        .flat_map(|(_, rates)| *rates)
        .fold(1.0, f64::max);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='760' height='{}' font-family='sans-serif' \
         font-size='13'>\n<rect width='100%' height='100%' fill='white'/>\n\
         <text x='10' y='24' font-weight='bold'>Messages a second</text>\n",
        50 + 62 * rows.len()
    );
    for (index, (name, colour)) in SERIES.iter().enumerate() {
        svg += &bar(LEFT + 185.0 * index as f64, 12, 14.0, colour, name);
    }
    for (row, (name, rates)) in rows.iter().enumerate() {
        let (top, name) = (
            48 + 62 * row,
            name.replace('&', "&amp;").replace('<', "&lt;"),
        );
        svg += &format!("<text x='10' y='{}'>{name}</text>\n", top + 28);
        for (index, (rate, (_, colour))) in rates.iter().zip(SERIES).enumerate() {
            svg += &bar(
                LEFT,
                top + 16 * index,
                LONGEST_BAR * rate / top_rate,
                colour,
                &format!("{rate:.0}"),
            );
        }
    }
    svg + "</svg>\n"
}
