//! `outfall wait URL... --then URL...`

use clap::{Arg, ArgAction, ArgMatches, Command};
use hyper::Uri;

use super::Tls;
use crate::{
    net::{
        dialer::{Dialer, endpoint},
        proxies::Proxies,
    },
    wait::{BadInput, Check, Plan, health::Health},
};

/// Each check holds a socket, and a process may often have only 1,024.
const CHECKS_A_STAGE: usize = 500;

#[derive(Clone)]
struct Named {
    component: String,
    url: Uri,
}

/// The URLs, split at each `--then`. That takes their places, which a derived parser forgets.
pub struct Stages(Vec<Vec<Named>>);

impl Stages {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn plan(&self, tls: &Tls) -> Result<Plan, BadInput> {
        self.0
            .iter()
            .try_for_each(|stage| fits_a_stage(stage.len()))?;
        let dialer = Dialer {
            proxies: Proxies::from_env().map_err(BadInput::of)?,
            trust: tls.for_urls(self.0.iter().flatten().map(|named| &named.url))?,
        };
        let check = |named: &Named| -> Box<dyn Check> {
            Box::new(Health::new(
                &named.component,
                named.url.clone(),
                dialer.clone(),
            ))
        };
        let stage = |urls: &Vec<Named>| urls.iter().map(check).collect();
        Ok(self.0.iter().map(stage).collect())
    }
}

pub fn fits_a_stage(checks: usize) -> Result<(), BadInput> {
    match checks {
        0..=CHECKS_A_STAGE => Ok(()),
        _ => Err(BadInput(format!(
            "{checks} checks in one stage are more than the limit of {CHECKS_A_STAGE}"
        ))),
    }
}

impl clap::Args for Stages {
    fn augment_args(command: Command) -> Command {
        let list = |id| Arg::new(id).action(ArgAction::Append).value_parser(named);
        let urls = list("urls").value_name("[NAME=]URL").required(true);
        let then = list("then").long("then").value_name("[NAME=]URL");
        command
            .arg(urls.help("URLs that must answer 2xx, checked side by side"))
            .arg(then.help("Check this URL, and those after it, once all before it have passed"))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Stages {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let placed = |id| {
            let places = matches.indices_of(id).into_iter().flatten();
            let values = matches.get_many::<Named>(id).into_iter().flatten();
            places.zip(values).map(move |(place, url)| (place, id, url))
        };
        let mut all: Vec<_> = placed("urls").chain(placed("then")).collect();
        all.sort_by_key(|(place, ..)| *place);
        let stages = all.chunk_by(|_, (_, id, _)| *id != "then");
        let stages = stages.map(|stage| stage.iter().map(|(.., url)| (*url).clone()).collect());
        Ok(Self(stages.collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

fn named(text: &str) -> Result<Named, &'static str> {
    let split = text.split_once('=');
    let split = split.filter(|(name, _)| !name.is_empty() && !name.contains("://"));
    let (name, rest) = split.unzip();
    let url = url(rest.unwrap_or(text))?;
    let component = name.or(url.host()).unwrap_or_default().to_owned();
    Ok(Named { component, url })
}

pub fn url(text: &str) -> Result<Uri, &'static str> {
    const FORM: &str = "write it as in http://HOST[:PORT]/PATH, or with https";
    let url: Uri = text.parse().map_err(|_| FORM)?;
    if url
        .authority()
        .is_some_and(|authority| authority.as_str().contains('@'))
    {
        return Err("credentials in a URL are not supported");
    }
    endpoint(&url).ok_or(FORM)?;
    Ok(url)
}
