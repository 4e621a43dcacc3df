//! A drain's line to the survey of its cluster.

use tokio::sync::watch;

use super::{Drainer, Inner, Shared, run::Current};
use crate::{
    drain::Subject,
    k8s::Cluster,
    model::{
        survey::{Brief, Survey},
        witness::Token,
    },
};

/// The survey goes on for as long as this value lives, and then removes its marker.
pub(super) struct Line {
    brief: watch::Sender<Brief>,
    findings: watch::Receiver<Survey>,
    is_new: bool,
}

impl Drainer {
    /// Has drains publish a marker in `cluster`, and ask the witnesses of its nodes.
    pub fn with_cluster(self, cluster: Cluster) -> Self {
        self.0.lock().cluster = Some(cluster);
        self
    }

    /// Waits until a drain that has ended has removed its marker.
    pub async fn tidy_up(&self) {
        let task = self.0.lock().survey_task.take();
        if let Some(task) = task
            && let Err(error) = task.await
        {
            tracing::error!(%error, "the survey of the cluster has failed");
        }
    }
}

impl Shared {
    /// Begins the survey for a drain that has just begun.
    pub(super) fn survey(&self, inner: &mut Inner, current: &mut Current) {
        let Some(cluster) = &inner.cluster else {
            return;
        };
        let brief = watch::Sender::new(Brief {
            pod_ips: self.pod_ips.get(),
            ..Brief::default()
        });
        update(&brief, &inner.plan.resolved(&self.prober));
        let beacons = self.beacons.clone();
        let survey = cluster.survey(brief.subscribe(), Box::new(move |from| beacons.open(from)));
        inner.survey_task = survey.task;
        current.survey = Some(Line {
            brief,
            findings: survey.findings,
            is_new: true,
        });
        current.hear_survey();
    }
}

impl Line {
    pub fn brief(&self, subjects: &[Subject]) {
        update(&self.brief, subjects);
    }

    pub fn supersede(&self, marker: Token) {
        (self.brief).send_if_modified(|brief| brief.superseded.replace(marker) != Some(marker));
    }

    /// The findings, if they have changed since the last call.
    pub fn news(&mut self) -> Option<Survey> {
        let has_ended = self.findings.has_changed().is_err();
        let latest = self.findings.borrow_and_update();
        let is_news = std::mem::take(&mut self.is_new) || latest.has_changed();
        match &*latest {
            // Nobody is left to say that the marker is void.
            Survey::Pending | Survey::Found(_) if has_ended => Some(Survey::Unavailable(
                "the survey of the cluster has failed".into(),
            )),
            latest => is_news.then(|| latest.clone()),
        }
    }
}

fn update(brief: &watch::Sender<Brief>, subjects: &[Subject]) {
    let checked = subjects
        .iter()
        .filter_map(|it| Some((it.name.clone(), it.check.clone()?)));
    let services = checked.collect();
    brief.send_if_modified(|brief| {
        std::mem::replace(&mut brief.services, services) != brief.services
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn findings_are_told_once_and_do_not_outlive_their_survey() {
        let (survey, findings) = watch::channel(Survey::Pending);
        let mut line = Line {
            brief: watch::Sender::default(),
            findings,
            is_new: true,
        };
        assert_eq!([line.news(), line.news()], [Some(Survey::Pending), None]);
        let found = Survey::Found(Default::default());
        survey.send_replace(found.clone());
        assert_eq!([line.news(), line.news()], [Some(found), None]);
        drop(survey);
        assert!(matches!(line.news(), Some(Survey::Unavailable(_))));
    }
}
