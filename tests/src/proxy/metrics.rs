//! Looking up samples in a scrape.

/// The text of one scrape.
#[derive(Debug)]
pub struct Metrics(pub String);

impl Metrics {
    /// The sum of the samples of this name that have all these labels; `None` if there is none.
    /// Label values are compared as the scrape spells them.
    pub fn get(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        let samples = self.0.lines().filter_map(|line| {
            let (series, value) = line.strip_prefix(name)?.rsplit_once(' ')?;
            let has = |(key, value): &(&str, &str)| {
                ['{', ',']
                    .iter()
                    .any(|lead| series.contains(&format!("{lead}{key}=\"{value}\"")))
            };
            let wanted = (series.is_empty() || series.starts_with('{')) && labels.iter().all(has);
            wanted.then(|| value.parse::<f64>().expect("a sample's value"))
        });
        samples.reduce(|sum, value| sum + value)
    }

    /// As [`Metrics::get`], for a whole number that must be there.
    #[track_caller]
    pub fn count(&self, name: &str, labels: &[(&str, &str)]) -> u64 {
        match self.get(name, labels) {
            Some(value) if value >= 0.0 && value.fract() == 0.0 => value as u64,
            other => panic!("{name} {labels:?} is {other:?} in:\n{}", self.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lookup_sums_the_samples_of_exactly_that_name_and_those_labels() {
        let scrape = Metrics(
            "# TYPE flows gauge\nflows 3\nflows_capacity 9\n\
             seen{service=\"a b\",kind=\"x\"} 1\nseen{service=\"a\",kind=\"x\"} 2.0\n"
                .into(),
        );
        assert_eq!(scrape.count("flows", &[]), 3);
        assert_eq!(scrape.count("seen", &[("kind", "x")]), 3);
        assert_eq!(scrape.count("seen", &[("kind", "x"), ("service", "a")]), 2);
        assert_eq!(scrape.get("seen", &[("vice", "a")]), None);
    }
}
