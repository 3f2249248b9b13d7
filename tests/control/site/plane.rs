//! Control planes with wgnode's CRDs and RBAC. One takes seconds to start, so each serves one test
//! after another, and is emptied in between.

use std::path::PathBuf;
use std::sync::{Mutex, Once, PoisonError};

use anyhow::Result;
use serde_json::{Value, json};
use wgnode_lab::cluster::objects::{INSTALL, KINDS, NAMESPACES, collection};
use wgnode_lab::cluster::{Api, ControlPlane};

static IDLE: Mutex<Vec<Plane>> = Mutex::new(Vec::new());

pub struct Plane {
    pub api: Api,
    pub control: ControlPlane,
    pub controller_config: PathBuf,
    pub agent_config: PathBuf,
}

impl Plane {
    pub fn take() -> Result<Self> {
        let idle = IDLE.lock().unwrap_or_else(PoisonError::into_inner).pop();
        idle.map_or_else(Self::start, Ok)
    }

    pub fn give_back(self) -> Result<()> {
        for namespace in NAMESPACES.into_iter().chain([INSTALL]) {
            for (kind, ..) in KINDS {
                // The API server's own Service, with its Endpoints and slice, stays.
                let path = collection(kind, namespace);
                let path = format!("{path}?fieldSelector=metadata.name!%3Dkubernetes");
                self.api.send("DELETE", &path, &Value::Null)?;
            }
        }
        static REGISTER: Once = Once::new();
        // SAFETY: the function is part of this executable, and does not unwind.
        REGISTER.call_once(|| _ = unsafe { libc::atexit(stop_idle) });
        IDLE.lock().unwrap_or_else(PoisonError::into_inner).push(self);
        Ok(())
    }

    fn start() -> Result<Self> {
        let control = ControlPlane::start()?;
        control.install()?;
        let api = Api::open(&control, control.kubeconfig())?;
        for name in NAMESPACES {
            api.request("POST", "/api/v1/namespaces", &json!({"metadata": {"name": name}}))?;
        }
        Ok(Self {
            controller_config: control.kubeconfig_for(INSTALL, "wgnode-controller")?,
            agent_config: control.kubeconfig_for(INSTALL, "wgnode-agent")?,
            api,
            control,
        })
    }
}

/// A static is never dropped, and the planes' folders would stay behind.
extern "C" fn stop_idle() {
    IDLE.lock().unwrap_or_else(PoisonError::into_inner).clear();
}
