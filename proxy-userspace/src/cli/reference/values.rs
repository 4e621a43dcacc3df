//! Every value of the chart. The schema gives the keys and their types, and `values.yaml` gives
//! their order, their defaults and, in the comment above each, their meaning.

use serde_json::Value;

use super::{code, literal, read, sentence, table, type_of};

const INTRODUCTION: &str = "# Chart values

These are all the values that the chart takes, and any other key is an error. A value with no description means
what the field of that name means in Kubernetes, or the key of that name in [the config file](configuration.md).
[The chart](chart.md) says what it derives from them and which combinations it refuses.
";

struct Chart {
    schema: Value,
    /// Each key's path and comment, in the file's order.
    comments: Vec<(String, String)>,
}

pub fn page() -> String {
    let text = read("deploy/chart/values.yaml");
    let defaults: Value = serde_saphyr::from_str(&text).expect("YAML");
    let chart = Chart {
        schema: serde_json::from_str(&read("deploy/chart/values.schema.json")).expect("JSON"),
        comments: comments(&text),
    };
    let mut rows = Vec::new();
    chart.add_values(&chart.schema, &defaults, "", &mut rows);
    INTRODUCTION.to_owned() + &table(["value", "type", "default", "meaning"], &rows)
}

fn comments(yaml: &str) -> Vec<(String, String)> {
    let (mut found, mut path, mut comment) = (Vec::new(), Vec::new(), String::new());
    for line in yaml.lines() {
        let text = line.trim_start();
        if let Some(words) = text.strip_prefix('#') {
            comment += words;
        } else if let Some((key, _)) = text.split_once(':') {
            path.truncate((line.len() - text.len()) / 2);
            path.push(key);
            found.push((path.join("."), std::mem::take(&mut comment)));
        } else {
            comment.clear();
        }
    }
    found
}

impl Chart {
    fn resolve<'a>(&'a self, schema: &'a Value) -> &'a Value {
        if let Some(link) = schema["$ref"].as_str() {
            let target = self.schema.pointer(link.trim_start_matches('#'));
            self.resolve(target.expect("a definition"))
        } else if schema["type"].is_null() && schema["allOf"].is_array() {
            self.resolve(&schema["allOf"][0])
        } else {
            schema
        }
    }

    fn add_values(&self, parent: &Value, given: &Value, prefix: &str, rows: &mut Vec<[String; 4]>) {
        let place = |name: &str| {
            let path = format!("{prefix}{name}");
            self.comments.iter().position(|(known, _)| *known == path)
        };
        let mut keys = Vec::from_iter(parent["properties"].as_object().into_iter().flatten());
        keys.sort_by_key(|(name, _)| place(name).unwrap_or(usize::MAX));
        for (name, schema) in keys {
            let (path, schema) = (format!("{prefix}{name}"), self.resolve(schema));
            let meaning = match place(name) {
                Some(index) => &self.comments[index].1,
                None => schema["description"].as_str().unwrap_or_default(),
            };
            let is_section = schema["properties"].is_object() && name != "resources";
            if is_section {
                if !meaning.is_empty() {
                    let title = format!("**`{path}`**");
                    rows.push([title, String::new(), String::new(), sentence(meaning)]);
                }
                self.add_values(schema, &given[name], &format!("{path}."), rows);
            } else {
                let default = code(&given.get(name).map(literal).unwrap_or_default());
                rows.push([code(&path), type_of(schema), default, sentence(meaning)]);
                let items = self.resolve(&schema["items"]);
                self.add_values(items, &Value::Null, &format!("{path}[]."), rows);
            }
        }
    }
}

#[test]
fn a_comment_belongs_to_the_key_below_it_unless_a_blank_line_parts_them() {
    let yaml = "# An example: x\n\na:\n  # One\n  # two.\n  b: 1\n  c: {d: 2}\n# Last.\ne: 3\n";
    let expected = [
        ("a", ""),
        ("a.b", " One two."),
        ("a.c", ""),
        ("e", " Last."),
    ];
    let expected = expected.map(|(path, comment)| (path.to_owned(), comment.to_owned()));
    assert_eq!(comments(yaml), expected);
}
