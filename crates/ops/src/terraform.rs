//! Writing a cluster as Terraform files. All that it stores is inert until Terraform writes the proposal.

use anyhow::{Result, ensure};
use windlass_state::Lease;
use windlass_state::documents::{self, Publication};
use windlass_terraform::Addresses;

use crate::preview::{CONFIG, Preview, Work};
use crate::roll::DrainOptions;
use crate::session::Session;

impl Session {
    /// The preview has only the steps on the state.
    pub async fn preview_for_terraform(&self) -> Result<Preview> {
        self.preview_from(&self.edit_existing().await?, None, false)
            .await
    }

    /// Returns the text of the one file.
    pub async fn terraform(&self, mut preview: Preview, lease: &Lease) -> Result<String> {
        let Work {
            provider,
            cluster,
            lock,
            agent,
            publication,
            ..
        } = &preview.work;
        let (state, key) = (self.state(), documents::terraform::<Addresses>());
        let (published, known) = tokio::try_join!(documents::published(&state), state.read(&key))?;
        for member in published.iter().flat_map(|own| own.pins.keys()) {
            ensure!(
                publication.pins.contains_key(member),
                "the etcd member {member} must leave etcd before its machine ends, which Terraform can't see to\n\
                 hint: put its group back, and remove it with `delete instancegroup`"
            );
        }
        let proposal = String::from_utf8(windlass_state::encode(&Publication {
            proposal: None,
            ..publication.clone()
        }))?;
        let mut addresses = known.clone().unwrap_or_default();
        let module = provider.terraform(cluster, lock, agent, &proposal).await?;
        let text = module.render(&mut addresses);

        let publishes = preview
            .plan
            .steps
            .extract_if(.., |step| step.resource.kind == CONFIG)
            .count()
            > 0;
        preview
            .plan
            .steps
            .iter_mut()
            .for_each(|step| step.after.retain(|other| other.kind != CONFIG));
        self.apply(
            &preview,
            &self.edit_existing().await?,
            DrainOptions::default(),
            lease,
        )
        .await?;
        if publishes {
            self.store_addons(&preview.work).await?;
            self.store_configs(
                &preview.work.publication,
                published.as_ref(),
                &preview.work.configs,
            )
            .await?;
        }
        if let Some(engine) = preview.work.provider.engine() {
            engine.hand_out(module, lease).await?;
        }
        if known.as_ref() != Some(&addresses) {
            lease.confirm().await?;
            state.overwrite(&key, &addresses).await?;
        }
        Ok(text)
    }
}
