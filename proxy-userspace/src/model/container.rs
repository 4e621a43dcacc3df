//! A container's command line, as a Pod's spec gives it.

use serde::Deserialize;
use shlex::Shlex;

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
    /// What follows a shell's `-c` is split as the shell would, and loses its comments.
    fn words(&self) -> Vec<String> {
        let (mut words, mut is_script) = (Vec::new(), false);
        for item in self.command.iter().chain(&self.args).flatten() {
            if is_script {
                let parts =
                    Shlex::new(item).map(|part| part.trim_end_matches([';', '&']).to_owned());
                words.extend(parts.filter(|part| !part.is_empty()));
            } else {
                words.push(item.clone());
                let letters = item.strip_prefix('-').unwrap_or_default();
                is_script = letters.contains('c') && letters.chars().all(char::is_alphabetic);
            }
        }
        words
    }

    /// Whether its command line names this program, in any folder.
    pub fn runs(&self, program: &str) -> bool {
        let mut words = self
            .words()
            .into_iter()
            .filter(|word| !word.starts_with('-'));
        words.any(|word| word.rsplit('/').next() == Some(program))
    }

    /// A variable's value, if the spec spells it out.
    pub fn variable(&self, name: &str) -> Option<&str> {
        let variable = self
            .env
            .iter()
            .flatten()
            .rfind(|variable| variable.name == name)?;
        variable.value.as_deref()
    }

    /// The last value of `--name`, after `=` or as the next word. Kubernetes' programs take `_`
    /// for `-` in a name, and kubelet puts a variable in the place of `$(NAME)`.
    pub fn flag(&self, name: &str) -> Option<String> {
        let all = self.words();
        let (mut words, mut last) = (all.iter().map(String::as_str), None);
        while let Some(word) = words.next() {
            let (key, value) = word.split_once('=').unzip();
            let key = key.unwrap_or(word).strip_prefix("--");
            if key.is_some_and(|key| key.replace('_', "-") == name) {
                last = value.or_else(|| words.next());
            }
        }
        let value = last?.trim_matches(['"', '\'']);
        let reference = value
            .strip_prefix("$(")
            .and_then(|rest| rest.strip_suffix(')'));
        Some(
            reference
                .and_then(|name| self.variable(name))
                .unwrap_or(value)
                .to_owned(),
        )
    }
}
