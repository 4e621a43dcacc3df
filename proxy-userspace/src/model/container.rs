//! A container's command line, as a Pod's spec gives it.

use serde::Deserialize;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Container {
    pub name: String,
    command: Option<Vec<String>>,
    args: Option<Vec<String>>,
    env: Option<Vec<Variable>>,
}

#[derive(Debug, Deserialize)]
struct Variable {
    name: String,
    value: Option<String>,
}

impl Container {
    /// Items are split at spaces too, for a command line that is given to `sh -c`.
    fn words(&self) -> impl Iterator<Item = &str> {
        let items = self.command.iter().chain(&self.args).flatten();
        items.flat_map(|item| item.split_whitespace())
    }

    /// Whether its command line names this program, in any folder.
    pub fn runs(&self, program: &str) -> bool {
        let mut words = self.words().filter(|word| !word.starts_with('-'));
        words.any(|word| word.rsplit('/').next() == Some(program))
    }

    /// A variable's value, if the spec spells it out.
    pub fn variable(&self, name: &str) -> Option<&str> {
        let variable = self.env.iter().flatten().rfind(|it| it.name == name)?;
        variable.value.as_deref()
    }

    /// The last value of `--name`, after `=` or as the next word. Kubernetes' programs take `_`
    /// for `-` in a name, and kubelet puts a variable in the place of `$(NAME)`.
    pub fn flag(&self, name: &str) -> Option<&str> {
        let (mut words, mut last) = (self.words(), None);
        while let Some(word) = words.next() {
            let (key, value) = word.split_once('=').unzip();
            let key = key.unwrap_or(word).strip_prefix("--");
            if key.is_some_and(|key| key.replace('_', "-") == name) {
                last = value.or_else(|| words.next());
            }
        }
        let value = last?.trim_matches(['"', '\'']);
        let reference = value.strip_prefix("$(").and_then(|it| it.strip_suffix(')'));
        Some(reference.and_then(|it| self.variable(it)).unwrap_or(value))
    }
}
