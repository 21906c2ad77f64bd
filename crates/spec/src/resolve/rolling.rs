//! The limits of a roll.

use super::field::Field;
use crate::cluster::{Group, Role, RollingUpdate};
use crate::diagnostic::{Code, Diagnostics};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Share {
    Nodes(u32),
    Percent(u32),
}

fn share(field: &Field, found: &mut Diagnostics) -> Option<Share> {
    field.read(crate::fields::Type::Amount)?;
    field.parse_with(found, |text| {
        let share = match text.strip_suffix('%') {
            Some(percent) => percent
                .parse()
                .ok()
                .filter(|percent| *percent <= 100)
                .map(Share::Percent),
            None => text
                .parse()
                .ok()
                .filter(|nodes| *nodes <= 5000)
                .map(Share::Nodes),
        };
        share.ok_or(format!(
            "{text} is not a number of nodes such as 2, or a percentage such as 25%"
        ))
    })
}

/// A percentage is rounded down, but never to nothing.
fn at_least_one(share: Share, of: u32) -> u32 {
    match share {
        Share::Nodes(nodes) => nodes,
        Share::Percent(percent) => (of.saturating_mul(percent) / 100).max(1),
    }
}

/// Each field is the group's, or else the cluster's, as in kOps.
pub(super) fn of_group(
    group: &Group,
    own: &Field,
    cluster: &Field,
    found: &mut Diagnostics,
) -> RollingUpdate {
    let field = |name| {
        Some(own.get(name))
            .filter(Field::is_set)
            .unwrap_or(cluster.get(name))
    };
    let (surge, unavailable) = (
        share(&field("maxSurge"), found),
        share(&field("maxUnavailable"), found),
    );
    let drain_and_terminate = field("drainAndTerminate").flag().unwrap_or(true);
    let is_zero = |share| matches!(share, Some(Share::Nodes(0) | Share::Percent(0)));
    if group.role == Role::ControlPlane {
        if own.get("maxSurge").is_set() && !is_zero(surge) {
            own.get("maxSurge")
                .invalid(
                    found,
                    "a control plane can't surge, because it has one etcd disk",
                )
                .hint("remove it");
        }
        if own.get("maxUnavailable").is_set()
            && unavailable.is_some_and(|share| at_least_one(share, group.size) != 1)
        {
            let message =
                "maxUnavailable has no effect here: control planes go one at a time".into();
            own.get("maxUnavailable")
                .report(found, Code::NoEffect, message);
        }
        return RollingUpdate {
            drain_and_terminate,
            ..RollingUpdate::default()
        };
    }
    let stays_whole = unavailable == Some(Share::Nodes(0));
    if stays_whole && is_zero(surge) {
        field("maxUnavailable")
            .invalid(found, "maxSurge is 0 too, so no node could be replaced")
            .hint("raise one of the two");
    }
    let max_surge = match surge {
        Some(Share::Nodes(nodes)) => nodes,
        Some(Share::Percent(percent)) => (group.size * percent).div_ceil(100),
        None => stays_whole.into(),
    };
    let max_unavailable = unavailable.map_or((max_surge == 0).into(), |share| {
        at_least_one(share, group.size)
    });
    RollingUpdate {
        max_surge,
        max_unavailable,
        drain_and_terminate,
    }
}

pub(super) fn max_concurrent(section: &Field, workers: u32, found: &mut Diagnostics) -> u32 {
    // They are checked even if every group has its own.
    let [field, ..] = ["maxConcurrentNodes", "maxSurge", "maxUnavailable"]
        .map(|name| (section.get(name), share(&section.get(name), found)));
    if field.1 == Some(Share::Nodes(0)) {
        field
            .0
            .invalid(found, "no node could be replaced")
            .hint("use 1 or more");
    }
    at_least_one(field.1.unwrap_or(Share::Percent(10)), workers)
}
