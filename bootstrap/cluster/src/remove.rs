//! `remove`: takes keelson off every host of the file.

use keelson_core::{Agreement, Failure};
use keelson_plan::goals::Goal;

use crate::hosts::Platform;
use crate::{Fleet, Preview, engine};

pub async fn remove<H: Platform>(fleet: &mut Fleet<H>, agreement: &Agreement<'_>) -> Result<(), Failure> {
    engine::pursue(fleet, &Goal::Remove, agreement, None).await.map(drop)
}

pub async fn dry_run<H: Platform>(fleet: &mut Fleet<H>) -> Result<Preview, Failure> {
    Ok(Preview { obstacles: fleet.missing_hosts(), ..engine::preview(fleet, &Goal::Remove).await? })
}
