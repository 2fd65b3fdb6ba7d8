//! A scatter chart of numbered dots, laid out so that no number hides another.

use minijinja::{Value, context};

use super::chart::axis;

/// How many colours the style sheet has for dots.
pub(super) const COLOURS: usize = 6;
/// The room that a number takes on the narrowest screen, in percent of the chart's width and height.
const NUMBER_SIZE: [f64; 2] = [8.0, 8.5];

type TickWriter = fn(&[f64]) -> Vec<String>;

pub(super) struct Scatter<'a> {
    pub title: &'a str,
    pub dots: Vec<Dot>,
    /// The formatters for the ticks of the horizontal and vertical axes.
    pub tick_texts: [TickWriter; 2],
}

#[derive(Default)]
pub(super) struct Dot {
    pub number: usize,
    pub title: String,
    pub colour: usize,
    pub is_faulty: bool,
    pub is_on_frontier: bool,
    pub position: [f64; 2],
    pub intervals: Option<[[f64; 2]; 2]>,
}

impl Scatter<'_> {
    pub fn render(&self) -> anyhow::Result<Value> {
        let axes = [0, 1].map(|direction| self.ticks(direction));
        let percent = |direction: usize, value: f64| match axes[direction][..] {
            [start, .., end] => (value - start) / (end - start) * 100.0,
            _ => 0.0,
        };
        let points: Vec<[f64; 2]> =
            self.dots.iter().map(|dot| [0, 1].map(|it| percent(it, dot.position[it]))).collect();
        let dot = |((dot, point), place): ((&Dot, &[f64; 2]), [f64; 2])| {
            context! {
                number => dot.number,
                title => dot.title,
                colour => dot.colour,
                is_faulty => dot.is_faulty,
                is_on_frontier => dot.is_on_frontier,
                x => point[0],
                y => point[1],
                place,
                is_moved => place != *point,
                intervals => dot.intervals.map(|all| [0, 1].map(|it| all[it].map(|end| percent(it, end)))),
            }
        };
        let [across, up] = [0, 1].map(|direction| {
            let ticks = &axes[direction];
            let tick = |(tick, text): (&f64, String)| context! { percent => percent(direction, *tick), text };
            ticks.iter().zip(self.tick_texts[direction](ticks)).map(tick).collect::<Vec<_>>()
        });
        let dots: Vec<Value> = self.dots.iter().zip(&points).zip(places_for_numbers(&points)).map(dot).collect();
        super::render("scatter.html", context! { title => self.title, dots, across, up }).map(Value::from_safe_string)
    }

    /// Round values that span the dots and their intervals. The axis starts at zero only if they come near it.
    fn ticks(&self, direction: usize) -> Vec<f64> {
        let of_dot =
            |dot: &Dot| dot.intervals.into_iter().flat_map(move |it| it[direction]).chain([dot.position[direction]]);
        let highest = self.dots.iter().flat_map(of_dot).fold(0.0, f64::max);
        let lowest = self.dots.iter().flat_map(of_dot).fold(highest * 0.8, f64::min);
        let (_, from_zero) = axis(highest - lowest);
        let step = from_zero.get(1).copied().unwrap_or(1.0);
        let first = (lowest / step).floor() as u64;
        (first..=((highest / step).ceil() as u64).max(first + 1)).map(|index| index as f64 * step).collect()
    }
}

/// Places each dot's number on its point if no other point is near, and otherwise at the nearest free place. The chart
/// joins a moved number to its point with a line.
fn places_for_numbers(points: &[[f64; 2]]) -> Vec<[f64; 2]> {
    let is_near = |one: &[f64; 2], other: &[f64; 2], share: f64| {
        (0..2).all(|direction| (one[direction] - other[direction]).abs() < NUMBER_SIZE[direction] * share)
    };
    let mut steps: Vec<[i32; 2]> = (-12..=12).flat_map(|across| (-12..=12).map(move |up| [across, up])).collect();
    // A horizontal step is long on a wide screen, so vertical steps are tried first.
    steps.sort_by_key(|[across, up]| 50 * across * across + up * up);
    let mut places: Vec<[f64; 2]> = Vec::new();
    for (index, point) in points.iter().enumerate() {
        let is_free = |place: &[f64; 2]| {
            let hides = |(other, it): (usize, &[f64; 2])| other != index && is_near(place, it, 0.6);
            place.iter().all(|percent| (0.0..=100.0).contains(percent))
                && !places.iter().any(|taken| is_near(place, taken, 0.99))
                && !points.iter().enumerate().any(hides)
        };
        let mut candidates =
            steps.iter().map(|step| [0, 1].map(|it| point[it] + f64::from(step[it]) * NUMBER_SIZE[it]));
        places.push(candidates.find(is_free).unwrap_or(*point));
    }
    places
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn forty_numbers_on_one_point_all_show_and_a_lone_one_stays() {
        let points = [vec![[100.0, 0.0]; 40], vec![[5.0, 90.0]]].concat();
        let places = places_for_numbers(&points);
        for (index, one) in places.iter().enumerate() {
            let is_apart = |other: &[f64; 2]| (one[0] - other[0]).abs() > 7.9 || (one[1] - other[1]).abs() > 8.4;
            assert!(places[..index].iter().all(is_apart), "{one:?}");
        }
        assert_eq!(places[40], [5.0, 90.0]);
    }
}
