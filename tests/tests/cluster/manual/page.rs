//! The commands of a page, and the output that it shows for them.

use std::{fs, net::Ipv4Addr};

/// A shell block, with the text block that follows it directly.
#[derive(Debug, PartialEq)]
pub struct Step {
    pub heading: String,
    pub script: String,
    pub shown: String,
}

pub fn steps(name: &str) -> Vec<Step> {
    let path = format!("{}/../docs/{name}", env!("CARGO_MANIFEST_DIR"));
    let steps = parse(&fs::read_to_string(path).expect("read a page"));
    assert!(!steps.is_empty(), "{name} has no commands");
    steps
}

fn parse(page: &str) -> Vec<Step> {
    let (mut steps, mut heading) = (Vec::<Step>::new(), "");
    let parts = Vec::from_iter(page.split("```"));
    for [before, block] in parts.as_chunks().0 {
        let last = before
            .lines()
            .rev()
            .find_map(|line| line.strip_prefix("## "));
        heading = last.unwrap_or(heading);
        if let Some(script) = block.strip_prefix("sh\n") {
            steps.push(Step {
                heading: heading.into(),
                script: script.into(),
                shown: String::new(),
            });
        } else if let (Some(shown), "") = (block.strip_prefix("text\n"), before.trim()) {
            steps.last_mut().expect("a command").shown = shown.into();
        }
    }
    steps
}

impl Step {
    /// A line that is continued, and a here-document, belong to one command.
    pub fn commands(&self) -> usize {
        let script = self.script.replace("\\\n", " ");
        let parts = script.split("\nEOF\n");
        let outside = parts.filter_map(|part| part.split("<<EOF").next());
        outside.flat_map(str::lines).count()
    }

    /// Whether a reader who does not see the output yet may simply try again.
    pub fn is_repeatable(&self) -> bool {
        let verbs = ["helm", "apply", "create", "run", "drain", "restart", "wait"];
        let mut words = self.script.split_whitespace();
        !words.any(|word| verbs.contains(&word))
    }

    pub fn shows_a_failure(&self) -> bool {
        self.shown.contains("command terminated with exit code")
    }

    /// Each line that the page shows must be in `output`, in that order. A line `...` stands for
    /// lines that the page leaves out.
    pub fn matches(&self, output: &str, stable: &[Ipv4Addr]) -> bool {
        let mut lines = output.lines();
        let mut shown = self.shown.lines().map(str::trim);
        shown.all(|shown| {
            matches!(shown, "" | "...") || lines.any(|line| is_alike(shown, line, stable))
        })
    }
}

/// Ages, counts, ports and the names of Pods and nodes differ between runs. So a word with a digit
/// may be any word, unless it has one of the `stable` addresses.
fn is_alike(shown: &str, line: &str, stable: &[Ipv4Addr]) -> bool {
    let kept = |word: &str| Vec::from_iter(addresses(word).filter(|found| stable.contains(found)));
    let is_same = |(shown, word): (&str, &str)| {
        let may_differ = shown.contains(|letter: char| letter.is_ascii_digit());
        shown == word || (may_differ && kept(shown) == kept(word))
    };
    let (shown, words) = (shown.split_whitespace(), line.split_whitespace());
    shown.clone().count() == words.clone().count() && shown.zip(words).all(is_same)
}

pub fn addresses(text: &str) -> impl Iterator<Item = Ipv4Addr> {
    let words = text.split(|letter: char| !letter.is_ascii_digit() && letter != '.');
    words.filter_map(|word| word.trim_end_matches('.').parse().ok())
}

#[test]
fn output_may_differ_from_the_page_only_in_what_is_not_stable() {
    let page = "## Look\n```sh\nget \\\n  all\napply <<EOF\na\nb\nEOF\nget\n```\n\n\
                ```text\npod-1 Ready 10.0.0.50:40001 3s\n...\nend\n```\nA picture:\n```text\nx\n```";
    let [step] = &parse(page)[..] else {
        panic!("one step")
    };
    assert_eq!((&*step.heading, step.commands()), ("Look", 3));
    let matches = |output| step.matches(output, &[Ipv4Addr::new(10, 0, 0, 50)]);

    assert!(matches("head\npod-x   Ready 10.0.0.50:7 2m\nmore\nend\n"));
    for wrong in [
        "pod-1 Pending 10.0.0.50:40001 3s\nend",
        "pod-1 Ready 10.0.0.5:40001 3s\nend",
        "pod-1 Ready 10.0.0.50:40001\nend",
        "end\npod-1 Ready 10.0.0.50:40001 3s",
        "",
    ] {
        assert!(!matches(wrong), "{wrong}");
    }
}
