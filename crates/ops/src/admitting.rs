//! Making and starting machines, each with the right to join under its name.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use windlass_pki::JoinToken;
use windlass_plan::roll::Mark;
use windlass_spec::{Instance, Role};
use windlass_state::Prefix;
use windlass_state::documents::{self, Admission, Standing};

const TOKEN_LIFETIME: SignedDuration = SignedDuration::from_hours(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Admitter {
    Apply,
    Roll { is_spare: bool },
}

/// Admits a new machine under this name, and no earlier one any longer.
pub(crate) async fn admit(
    state: &Prefix,
    instance: &Instance,
    by: Admitter,
) -> Result<Option<JoinToken>> {
    let token = (instance.role == Role::Node).then(JoinToken::generate);
    let invited = |token| Standing::Invited {
        token,
        until: Timestamp::now() + TOKEN_LIFETIME,
    };
    let new = Admission {
        member: instance.etcd_member.clone(),
        is_spare: by == Admitter::Roll { is_spare: true },
        ..Admission::new(
            &instance.group,
            instance.role,
            token.clone().map_or(Standing::Closed, invited),
        )
    };
    let admission = |earlier: Option<Admission>| {
        let earlier = earlier.unwrap_or(new.clone());
        let mark = match earlier.mark {
            None if by == Admitter::Apply => None,
            Some(Mark::Leaving) => Some(Mark::Leaving),
            _ => Some(Mark::OnTrial),
        };
        Some(Admission {
            cordoned: earlier.cordoned,
            generation: earlier.generation + 1,
            mark,
            ..new.clone()
        })
    };
    state
        .update(&documents::admission(&instance.name), admission)
        .await?;
    Ok(token)
}

pub(crate) async fn change(
    state: &Prefix,
    instance: &str,
    change: impl Fn(&mut Admission),
) -> Result<()> {
    let changed = |before: Option<Admission>| {
        let mut after = before.clone()?;
        change(&mut after);
        (Some(&after) != before.as_ref()).then_some(after)
    };
    Ok(state
        .update(&documents::admission(instance), changed)
        .await?)
}

/// A machine that stopped before it joined still has its token.
pub(crate) fn extend_invitation(admission: &mut Admission) {
    if let Standing::Invited { until, .. } = &mut admission.standing {
        *until = Timestamp::now() + TOKEN_LIFETIME;
    }
}
