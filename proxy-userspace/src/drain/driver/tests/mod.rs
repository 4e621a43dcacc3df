mod rig;

use rig::{HANGS, HERE, Rig, SUCCESSOR, report, until};

use super::{CancelError, Trigger};
use crate::model::drain::{
    Outcome::{Cancelled, Deadline, Idle, Safe},
    Reason::{Connections, Routed, Unknown},
};

#[tokio::test]
async fn a_drain_holds_while_routed_and_while_a_connection_is_open() {
    let rig = Rig::new(HERE).await;
    rig.hold(&[0.0]);
    drop(rig.drainer.begin(Trigger::Hook));
    assert!(rig.drainer.is_draining());
    rig.waits_for(&[Routed, Connections]).await;
    assert!(!rig.drainer.may_withdraw());

    let second_caller = rig.drainer.begin(Trigger::Hook);
    rig.answer("503 Service Unavailable\r\nPod-IPv4: 192.0.2.2");
    rig.waits_for(&[Connections]).await;
    assert!(rig.drainer.may_withdraw());

    rig.hold(&[]);
    let ended = report(second_caller).await;
    assert_eq!((ended.outcome, ended.dry_run), (Safe, false));
    let state = rig.drainer.state();
    assert_eq!(
        (state.draining, state.progress, state.outcomes[&Safe]),
        (true, None, 1)
    );
    assert_eq!(report(rig.drainer.join().unwrap()).await, ended);
}

#[tokio::test]
async fn with_no_successor_or_no_evidence_it_ends_idle_and_says_why() {
    let cases = [
        (HERE, Routed, "no successor"),
        (
            "200 OK\r\nPod-IPv4: 192.0.2.2\r\nOutfall-Draining: true",
            Routed,
            "only draining",
        ),
        (HANGS, Unknown, "no answer within"),
        ("200 OK", Unknown, "no Pod-IPv4"),
    ];
    let drains = cases.map(async |(reply, reason, detail)| {
        let ended = report(Rig::new(reply).await.drainer.begin(Trigger::Hook)).await;
        assert_eq!((ended.outcome, ended.open[0].reason), (Idle, reason));
        assert!(ended.open[0].detail.contains(detail), "{ended:?}");
    });
    futures_util::future::join_all(drains).await;
}

#[tokio::test]
async fn a_url_that_changes_in_mid_drain_and_refuses_takes_the_clearance_back() {
    let mut rig = Rig::new(SUCCESSOR).await;
    rig.hold(&[0.0]);
    let run = rig.drainer.begin(Trigger::Hook);
    rig.waits_for(&[Connections]).await;

    let not_listening = tokio::net::TcpSocket::new_v4().unwrap();
    not_listening.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}/", not_listening.local_addr().unwrap());
    rig.config.services[0].health_check = Some(url.parse().unwrap());
    rig.drainer.reconfigure((&rig.config).into());
    rig.hold(&[]);
    let ended = report(run).await;
    assert_eq!(ended.outcome, Idle);
    assert!(ended.open[0].detail.contains("refused"), "{ended:?}");
}

#[tokio::test]
async fn observers_change_nothing_and_a_drain_closes_only_idle_connections() {
    let rig = Rig::new(SUCCESSOR).await;
    rig.hold(&[1.0, 90.0]);
    let observer = rig.drainer.observe();
    rig.waits_for(&[Connections]).await;
    assert_eq!(rig.drainer.cancel(), Err(CancelError::NotDraining));
    assert!(!rig.drainer.is_draining() && rig.drainer.join().is_none());
    assert_eq!(*rig.table.0.lock().unwrap(), [1.0, 90.0]);

    rig.drainer.begin(Trigger::Hook);
    until(|| *rig.table.0.lock().unwrap() == [1.0]).await;
    rig.hold(&[]);
    let ended = report(observer).await;
    assert_eq!(
        (ended.outcome, ended.dry_run, ended.closed_idle),
        (Safe, false, 1)
    );
}

#[tokio::test]
async fn observers_share_one_run_that_is_not_counted() {
    let rig = Rig::new(SUCCESSOR).await;
    let (first, second) = (rig.drainer.observe(), rig.drainer.observe());
    let ended = report(first).await;
    assert_eq!((ended.outcome, ended.dry_run), (Safe, true));
    assert_eq!(report(second).await, ended);
    let state = rig.drainer.state();
    assert_eq!(
        (state.outcomes[&Safe], state.last_report, state.observation),
        (0, None, None)
    );
}

#[tokio::test]
async fn a_cancel_goes_back_to_serving_unless_the_process_is_to_exit() {
    let rig = Rig::new(SUCCESSOR).await;
    rig.hold(&[0.0]);
    let run = rig.drainer.begin(Trigger::Hook);
    assert_eq!(rig.drainer.cancel(), Ok(()));
    assert!(!rig.drainer.is_draining());
    let next = rig.drainer.begin(Trigger::Signal);
    assert_eq!(report(run).await.outcome, Cancelled);
    assert_eq!(rig.drainer.cancel(), Err(CancelError::Terminating));

    rig.waits_for(&[Connections]).await;
    rig.drainer.force_deadline();
    let ended = report(next).await;
    assert_eq!(
        (ended.outcome, ended.open[0].reason),
        (Deadline, Connections)
    );
    let outcomes = rig.drainer.state().outcomes;
    assert_eq!(
        [Safe, Deadline, Cancelled].map(|outcome| outcomes[&outcome]),
        [0, 1, 1]
    );
}

#[tokio::test]
async fn a_signal_after_a_finished_drain_waits_for_connections_alone() {
    let rig = Rig::new(SUCCESSOR).await;
    let first = report(rig.drainer.begin(Trigger::Hook)).await;
    rig.answer(HERE);
    rig.hold(&[0.0]);
    let run = rig.drainer.begin(Trigger::Signal);
    rig.waits_for(&[Connections]).await;
    rig.hold(&[]);
    let second = report(run).await;
    assert_eq!((second.outcome, second.probes), (Safe, first.probes));
    assert_eq!(rig.drainer.state().outcomes[&Safe], 1);
}
